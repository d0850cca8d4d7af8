"""Grad-CAM (Selvaraju et al., ICCV 2017) for any mmaction2 recognizer, on its backbone's last feature maps or tokens.

It is written out because pytorch-grad-cam needs torchvision.

Shapes: T frames of H x W pixels. The backbone outputs P tokens, or feature maps of h x w, with C channels.
"""

from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np
import torch
from mmaction.registry import DATASETS
from mmengine.dataset import pseudo_collate
from torch import Tensor

from ..classifier import Classifier
from ..closed_form import ActorRecognizer
from ..data import Clip, ClipTable, is_blank
from ..engine.checkpointing import list_checkpoints
from ..errors import InputError
from ..inference import ClipReader, get_test_pipeline
from ..models import HubEncoder
from ..reporting.page import GradCAMSeries
from ..reporting.plots import Panel
from ..transforms.utils import unpack_frames
from ..vision.illumination import brighten_clip

# The opacity of the heatmap at its maximum.
MAX_HEATMAP_OPACITY = 0.75
# The factor by which the frame is dimmed, so that the heatmap stands out.
FRAME_BRIGHTNESS = 0.8


class GradCAMResult(NamedTuple):
    """The Grad-CAM of the middle frame of a clip.

    Attributes:
        frame: uint8 RGB `[H, W, 3]`.
        heatmap: The frame with the heatmap drawn over it. None for a backbone that outputs one vector per clip.
        predicted_label: The model's top-1 label.
    """

    frame: np.ndarray
    heatmap: np.ndarray | None
    predicted_label: int


def compute_gradcam(model: Any, sample: dict[str, Any], label: int | None = None) -> GradCAMResult:
    """Compute the Grad-CAM of one class.

    Args:
        model: A recognizer with a `backbone` and a `cls_head`.
        sample: An output of its test pipeline.
        label: The target class. The default is the predicted one.
    """
    activations, gradient, predicted_label = _compute_activations_and_gradient(model, sample, label)
    frames = _get_input_frames(model, sample)
    frame_count, height, width = frames.shape[:3]
    (frame,) = brighten_clip([np.ascontiguousarray(frames[frame_count // 2])])
    if activations.ndim < 3:
        return GradCAMResult(frame, None, predicted_label)

    if activations.ndim == 3:  # [T, P, C]
        grid = _get_patch_grid(model.backbone, activations.shape[1], height, width)
        heatmaps = _compute_token_heatmap(activations, gradient, *grid)[:frame_count]
    elif activations.ndim == 4:  # [T, C, h, w]
        heatmaps = _compute_feature_map_heatmap(activations, gradient)[:frame_count]
    else:  # [1, C, T, h, w]
        heatmaps = _compute_feature_map_heatmap(activations, gradient)[0]
    return GradCAMResult(frame, draw_heatmap(frame, heatmaps[len(heatmaps) // 2]), predicted_label)


def _compute_activations_and_gradient(
    model: Any, sample: dict[str, Any], label: int | None
) -> tuple[Tensor, Tensor, int]:
    """Return the backbone's last output, the gradient of the target logit with respect to it, and the top-1 label."""
    activations: list[Tensor] = []
    backbone_inputs: list[tuple[Any, ...]] = []
    head_logits: list[Tensor] = []  # The probabilities of a confident model are saturated, and have no gradient.

    def save_activations(module: Any, inputs: Any, output: Any) -> None:
        # Take the last of several stages, and the patch tokens of MViT's pair of patch tokens and class token.
        while isinstance(output, list | tuple):
            output = next(item for item in reversed(output) if not isinstance(item, Tensor) or item.ndim > 2)
        activations.append(output.requires_grad_())
        backbone_inputs.append(inputs)

    def save_logits(module: Any, inputs: Any, output: Tensor) -> None:
        head_logits.append(output.mean(dim=0))

    with (
        torch.enable_grad(),
        model.backbone.register_forward_hook(save_activations),
        model.cls_head.register_forward_hook(save_logits),
    ):
        (result,) = model.test_step(pseudo_collate([sample]))
        predicted_label = int(result.pred_score.argmax())
        target_label = predicted_label if label is None else label
        if head_logits:
            logits = head_logits[0]
            target_logit = logits[target_label]
        else:  # An incremental head has a row for each class, in the order in which they were learned.
            logits = result.row_scores
            target_logit = logits[model.cls_head.seen.tolist().index(target_label)]
        if len(logits) > 1:
            target_logit = target_logit - logits.mean()  # Ignore features that raise all logits equally.
        (gradient,) = torch.autograd.grad(target_logit, activations[0])
    output = activations[0]
    if isinstance(model.backbone, HubEncoder) and not gradient[:, 1:].any():  # The neck reads only the global tokens.
        output, gradient = model.backbone.backpropagate_to_patches(backbone_inputs[0][0], gradient[:, 0])
    return output.detach().float().cpu(), gradient.float().cpu(), predicted_label


def _get_input_frames(model: Any, sample: dict[str, Any]) -> np.ndarray:
    """Return the frames as uint8 `[T, H, W, 3]`: the foreground of a pair, and the first of several crops."""
    clip = sample["inputs"][0] if getattr(model, "needs_background", False) else sample["inputs"]
    if isinstance(model, ActorRecognizer):
        clip = model.get_actor_view(clip[None].float())[0].byte()
    frames = unpack_frames(clip).numpy()
    frames = frames[: getattr(model.backbone, "num_segments", len(frames))]
    if frames.dtype != np.uint8:  # The pipeline has normalized them.
        frames = cv2.normalize(frames, frames.copy(), 0, 255, cv2.NORM_MINMAX).astype(np.uint8)
    return frames


def _get_patch_grid(backbone: Any, token_count: int, height: int, width: int) -> tuple[int, int]:
    """Return the rows and columns of patches. For an unknown backbone, take the finest grid that fits `token_count`."""
    if isinstance(backbone, HubEncoder) and backbone.pixel_statistics is not None:
        return backbone.get_patch_grid(height, width)
    sizes = range(1, max(height, width) + 1)
    patch_size = next(size for size in sizes if (height // size) * (width // size) <= token_count)
    return max(1, height // patch_size), max(1, width // patch_size)


def _compute_token_heatmap(tokens: Tensor, gradient: Tensor, row_count: int, column_count: int) -> np.ndarray:
    """Compute `[T, row_count, column_count]` from `tokens` `[T, P, C]`, whose patch tokens come last.

    Tokens are not pooled uniformly, so each is weighted by its own gradient and not by the mean gradient.
    """
    relevance = (tokens * gradient).sum(dim=2).abs()
    grids = relevance[:, -row_count * column_count :].unflatten(1, (row_count, column_count))
    return np.stack([cv2.GaussianBlur(grid, (3, 3), 0) for grid in grids.numpy()])


def _compute_feature_map_heatmap(feature_maps: Tensor, gradient: Tensor) -> np.ndarray:
    """Compute `[batch, ...]` from `feature_maps` `[batch, C, ...]`, with each channel weighted by its mean gradient."""
    weights = gradient.mean(dim=tuple(range(2, feature_maps.ndim)), keepdim=True)
    return (weights * feature_maps).sum(dim=1).relu().numpy()


def draw_heatmap(frame: np.ndarray, heatmap: np.ndarray) -> np.ndarray:
    """Draw `heatmap` `[h, w]` over a grayscale copy of the uint8 RGB `frame` `[H, W, 3]`.

    Example:
        >>> draw_heatmap(np.zeros((48, 64, 3), np.uint8), np.eye(4, dtype=np.float32)).shape
        (48, 64, 3)
    """
    height, width = frame.shape[:2]
    heatmap = cv2.resize(heatmap / max(heatmap.max(), 1e-30), (width, height), interpolation=cv2.INTER_CUBIC).clip(0, 1)
    colors = cv2.applyColorMap((255 * heatmap).astype(np.uint8), cv2.COLORMAP_INFERNO)[..., ::-1]
    gray = cv2.cvtColor(frame, cv2.COLOR_RGB2GRAY)[..., None]
    opacity = MAX_HEATMAP_OPACITY * heatmap[..., None]
    return ((1 - opacity) * FRAME_BRIGHTNESS * gray + opacity * colors).astype(np.uint8)


def compute_gradcam_by_task(work_directory: Path, video_path: Path | None) -> GradCAMSeries | None:
    """Compute the Grad-CAM of one clip and class after each task, as in Figure 11 of Nguyen et al., 2024.

    Args:
        work_directory: That of an incremental run.
        video_path: The clip, whose target class is the prediction of the first model. With None, a test clip of task 0
            and its true class are used.

    Returns:
        The panels for the report, or None if the work directory has no checkpoints. If an input cannot be read, or the
        backbone has no spatial output, the series has only a note with the reason.
    """
    clip = None if video_path is None else Clip(str(video_path))
    label, table = None, ClipTable(Path(), [], [])
    panels: list[Panel] = []
    try:
        for task_index, checkpoint_path in list_checkpoints(work_directory, "task").items():
            classifier = Classifier(checkpoint_path)
            if clip is None:
                clip, label, table = _find_first_test_clip(classifier)
            localizer = classifier.bind_source(table).reader.localizer
            sample = ClipReader(get_test_pipeline(classifier.config), localizer=localizer).read(clip)
            frame, heatmap, predicted_label = compute_gradcam(classifier.model, sample, label)
            if heatmap is None:
                return GradCAMSeries("This backbone gives one vector for a clip, and so has no map to show.")
            if label is None:
                label = predicted_label
            if not panels:
                panels.append((frame, Path(clip.path).name))
            panels.append((heatmap, f"After task {task_index}. Answer: {classifier.label_names[predicted_label]}"))
    except InputError:
        return GradCAMSeries("The test videos or the checkpoints are not at hand. --clip names a video to show.")
    if label is None:
        return None
    return GradCAMSeries(f"Grad-CAM of the evidence for {classifier.label_names[label]}.", panels)


def _find_first_test_clip(classifier: Classifier) -> tuple[Clip, int, ClipTable]:
    """Find the first test clip of a learned class other than the blank one, its label, and all test clips."""
    dataset = DATASETS.build(classifier.config.test_dataloader.dataset)
    action_labels = {label for label in classifier.learned_labels if not is_blank(classifier.label_names[label])}
    for clip in dataset.data_list:
        if clip.label in action_labels:
            return Clip(dataset.split.get_video_path(clip), interval=clip.interval), clip.label, dataset.split
    raise InputError("No test clip is of a class that the model knows.")
