"""A camera's background in latent space: the patch tokens of reference frames, and a frame's distance from them.

Brookes et al. (2025) take the background from another clip of the same camera, and subtract it in latent space. This
module does so for each patch, which gives a location. It is nearest-neighbor anomaly detection as in PatchCore (Roth et
al., 2022), except that a patch is matched only near its own position, since most references contain an actor somewhere.

Shapes: R references, and a grid of H x W patches with C channels.
"""

import itertools
from collections.abc import Sequence

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..vision.detections import Detection
from ..vision.image_ops import find_components, threshold_by_local_maximum

# With fewer matching references, a frame has no background model.
MIN_REFERENCE_COUNT = 4
# Only this many of the most similar references are used, which separates day from infrared.
MAX_REFERENCE_COUNT = 24
# A reference shows another view if the median distance of its patches exceeds this. One view in similar light is
# mostly below 0.15, and two cameras in the same forest are above 0.2.
MAX_REFERENCE_DISTANCE = 0.18
# A patch's distance is the mean over this fraction of the references, the nearest ones. The others may show an actor.
NEAREST_REFERENCE_FRACTION = 0.25
MIN_NEAREST_COUNT = 2
# The patches from which a frame's mean token and the camera's shift are estimated.
SAMPLED_PATCHES = np.s_[1::3, 1::3]
NEIGHBORHOOD = list(itertools.product(range(3), repeat=2))
BLUR_SIGMA_PATCHES = 0.8
# The contrast that gets a confidence of 0.5: a constant, plus a multiple of the frame's median distance.
MIN_CONTRAST = 0.06
NOISE_FACTOR = 0.5
# An actor extends as far as the contrast exceeds this fraction of its maximum within this many patches.
EXTENT_RATIO = 0.5
EXTENT_KERNEL_PATCHES = 7
# The exponent of the contrast in the odds of an actor.
CONFIDENCE_EXPONENT = 4
# Weaker detections are dropped, except for a frame's strongest.
MIN_CONFIDENCE = 0.2
# The distance map is upsampled by this factor for the contours.
UPSAMPLING_FACTOR = 4


def compute_distance_map(tokens: np.ndarray, references: Sequence[np.ndarray]) -> np.ndarray | None:
    """Compare the patch `tokens` `[H, W, C]` of a frame with those of `references`. The scale of a token is ignored.

    Returns:
        Each patch's cosine distance from the background, `[H, W]`. None if fewer than `MIN_REFERENCE_COUNT` references
        show the same view.
    """
    references = [reference for reference in references if reference.shape == tokens.shape]
    if len(references) < MIN_REFERENCE_COUNT:
        return None
    query = _normalize_tokens(tokens)
    aligned = torch.stack([_align_reference(query, reference) for reference in _select_references(query, references)])
    distances = _match_patches(query, aligned).masked_fill(~aligned.any(dim=3), 1)  # [R, H, W], 1 where uncovered
    distances = distances[distances.flatten(1).median(dim=1).values <= MAX_REFERENCE_DISTANCE]
    if len(distances) < MIN_REFERENCE_COUNT:
        return None

    nearest_count = max(MIN_NEAREST_COUNT, round(NEAREST_REFERENCE_FRACTION * len(distances)))
    nearest = distances.topk(nearest_count, dim=0, largest=False).values
    nearest = nearest.where(nearest < 1, torch.nan).nanmean(dim=0)
    nearest = nearest.nan_to_num(float(nearest.nanmedian()))  # After a shift, no reference may cover the border.
    return cv2.GaussianBlur(nearest.numpy(), (0, 0), BLUR_SIGMA_PATCHES)


def _normalize_tokens(tokens: np.ndarray) -> Tensor:
    return F.normalize(torch.from_numpy(tokens).float(), dim=-1)


def _select_references(query: Tensor, references: Sequence[np.ndarray]) -> list[Tensor]:
    """Return the normalized tokens of the references whose mean token is nearest to that of `query`."""
    means = np.stack([reference[SAMPLED_PATCHES].mean(axis=(0, 1)) for reference in references])
    similarities = _normalize_tokens(means) @ query[SAMPLED_PATCHES].mean(dim=(0, 1))
    order = similarities.argsort(descending=True, stable=True)
    return [_normalize_tokens(references[index]) for index in order[:MAX_REFERENCE_COUNT]]


def _align_reference(query: Tensor, reference: Tensor) -> Tensor:
    """Undo a shift of the camera, which is the median displacement of the best matches. Uncovered patches are 0."""
    height, width = query.shape[:2]
    grid = torch.cartesian_prod(torch.arange(height), torch.arange(width))
    matches = (query[SAMPLED_PATCHES].flatten(0, 1) @ reference.flatten(0, 1).T).argmax(dim=1)
    displacements = grid[matches] - grid.view(height, width, 2)[SAMPLED_PATCHES].flatten(0, 1)
    rows, columns = displacements.median(dim=0).values.tolist()
    return F.pad(reference, (0, 0, -columns, columns, -rows, rows)) if rows or columns else reference


def _match_patches(query: Tensor, references: Tensor) -> Tensor:
    """Compute each patch's distance `[R, H, W]` to the nearest of the 3 x 3 patches at its position in a reference."""
    reference_count, height, width = references.shape[:3]
    padded = F.pad(query, (0, 0, 1, 1, 1, 1))
    neighbors = torch.stack(
        [padded[row : row + height, column : column + width] for row, column in NEIGHBORHOOD], dim=3
    )
    # Each reference patch is multiplied with the query's patches around it, which avoids copying the references.
    products = references.flatten(1, 2).transpose(0, 1) @ neighbors.flatten(0, 1)  # [H * W, R, 9]
    products = products.permute(2, 1, 0).unflatten(2, (height, width))
    similarities = torch.zeros(reference_count, height + 2, width + 2)
    for (row, column), product in zip(NEIGHBORHOOD, products, strict=True):
        window = similarities[:, row : row + height, column : column + width]
        window.copy_(window.maximum(product))
    return 1 - similarities[:, 1:-1, 1:-1]


def extract_detections(distances: np.ndarray, frame_index: int) -> list[Detection]:
    """Convert the peaks of a distance map `[H, W]` to detections, the most confident first.

    Example:
        >>> distances = np.full((10, 10), 0.1, np.float32)
        >>> distances[2:4, 5:9] = 0.4
        >>> [(detection.box, detection.confidence) for detection in extract_detections(distances, frame_index=0)]
        [((0.5, 0.2, 0.4, 0.2), 0.982)]
    """
    noise = float(np.median(distances))
    contrast = (distances - noise) / (MIN_CONTRAST + NOISE_FACTOR * noise)
    contrast = cv2.resize(contrast, None, fx=UPSAMPLING_FACTOR, fy=UPSAMPLING_FACTOR)
    is_near_peak = threshold_by_local_maximum(contrast, EXTENT_RATIO, EXTENT_KERNEL_PATCHES * UPSAMPLING_FACTOR)
    labels, boxes, _ = find_components(is_near_peak & (contrast > EXTENT_RATIO * min(1, contrast.max())))
    size = np.array(contrast.shape[::-1])
    detections = []
    for label in range(1, len(boxes)):
        mask = labels == label
        confidence = 1 - 1 / (1 + float(contrast[mask].max()) ** CONFIDENCE_EXPONENT)
        (contour,), _ = cv2.findContours(mask.astype(np.uint8), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
        points = ((cv2.approxPolyDP(contour, 1, closed=True)[:, 0] + 0.5) / size).round(3).tolist()
        box = tuple((boxes[label] / np.tile(size, 2)).round(4).tolist())
        detections.append(Detection(frame_index, box, round(confidence, 3), contour=tuple(map(tuple, points))))
    detections.sort(key=lambda detection: -detection.confidence)
    return detections[:1] + [detection for detection in detections[1:] if detection.confidence >= MIN_CONFIDENCE]
