"""VideoMix (Yun et al., 2020) and ActorCutMix (Zou et al., 2023), which mix two clips and their labels.

They are the baselines of Table 5 in Nguyen et al., 2024.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch
from mmaction.models.utils import CutmixBlending
from mmaction.registry import MODELS, TRANSFORMS
from mmcv.transforms import BaseTransform

from ..errors import InputError
from ..utils.files import StrPath
from ..vision.annotations import read_box_masks
from ..vision.image_ops import composite
from .randaugment import VideoRandAug
from .utils import Results, check_range, get_clip

# The gray level that replaces the people in the clip that supplies the scene.
FILL_INTENSITY = 127
# The exponent in ActorCutMix's label weight. A higher value gives a small actor more weight.
LABEL_EXPONENT = 4


@MODELS.register_module()
class VideoMix(CutmixBlending):
    """Replace one box, in all frames, with pixels from another clip. Use it as `model.data_preprocessor.blending`.

    Args:
        prob: The probability that a batch is mixed.
        alpha: The box's fraction of the frame area is drawn from Beta(alpha, alpha).

    Example:
        >>> blending = dict(type="VideoMix", num_classes=101, prob=0.25)
        >>> MODELS.build(dict(type="ActionDataPreprocessor", blending=blending)).blending.prob
        0.25
    """

    def __init__(self, num_classes: int, prob: float = 0.5, alpha: float = 1.0) -> None:
        super().__init__(num_classes, alpha)
        self.prob = check_range("prob", prob)

    def __call__(self, imgs: torch.Tensor, batch_data_samples: Any, **kwargs: Any) -> tuple[torch.Tensor, Any]:
        if len(imgs) < 2:
            raise InputError(
                "VideoMix mixes the clips of one pass, so train_dataloader.batch_size must be at least 2. "
                f"This batch has size {len(imgs)}."
            )
        if torch.rand(()) < self.prob:
            return super().__call__(imgs, batch_data_samples, **kwargs)
        return imgs, batch_data_samples


@TRANSFORMS.register_module()
class ActorCutMix(BaseTransform):
    """Composite the person boxes of a clip on another clip, whose own person boxes are filled with gray.

    The clip's label gets the weight `1 - (1 - r)^4`, where r is the fraction of pixels in its boxes. A clip without
    boxes is unchanged. Put it directly after the decoder. It needs a bgdebias dataset.

    Required Keys:
        - imgs
        - label
        - name, dataset, sample_idx
        - frame_inds, total_frames, original_shape

    Modified Keys:
        - imgs
        - label: Becomes a soft label, `[num_classes]`.

    Args:
        boxes: The output directory of tools/detect_people.py. The boxes of `a/b.avi` are in `a/b.avi.json`.
        prob: The probability that a clip is mixed.
        randaug: Arguments of the `VideoRandAug` that the other clips get. None leaves them unchanged.

    Example:
        >>> Path("boxes").mkdir()
        >>> pipeline = [dict(type="VideoDecode"), dict(type="ActorCutMix", boxes="boxes", prob=0.25)]
        >>> TRANSFORMS.build(pipeline[-1]).prob
        0.25
    """

    def __init__(self, boxes: StrPath, prob: float = 0.5, randaug: Mapping[str, Any] | None = None) -> None:
        self.randaug = None if randaug is None else TRANSFORMS.build(dict(randaug, type=VideoRandAug))
        self.boxes = Path(boxes).expanduser()
        self.prob = check_range("prob", prob)
        if not self.boxes.is_dir():
            raise InputError(f"boxes={str(boxes)!r} is not a directory. Create it with tools/detect_people.py.")

    def transform(self, results: Results) -> Results:
        dataset = results["dataset"]
        label = torch.zeros(len(dataset.metainfo["classes"]))
        own_weight = 1.0
        if np.random.random() < self.prob and len(dataset) > 1:
            clip = get_clip(results)
            height, width = clip[0].shape[:2]
            actor_masks = self.read_masks(results, (height, width))
            if actor_masks.any():
                offset = np.random.randint(1, len(dataset))  # An offset of 0 would select the clip itself.
                other_sample = dataset.decode_sample((results["sample_idx"] + offset) % len(dataset))
                results["imgs"] = list(composite(clip, actor_masks, self.remove_people(other_sample, height, width)))
                own_weight = 1 - (1 - actor_masks.mean()) ** LABEL_EXPONENT
                label[other_sample["label"]] = 1 - own_weight
        elif self.randaug is not None:
            results = self.randaug(results)
        label[results["label"]] += own_weight
        results["label"] = label
        return results

    def remove_people(self, results: Results, height: int, width: int) -> np.ndarray:
        """Resize a decoded clip to `[T, height, width, 3]`, and fill its person boxes with gray."""
        frames = np.stack([cv2.resize(frame, (width, height)) for frame in results["imgs"]])
        return composite(frames, ~self.read_masks(results, (height, width)), FILL_INTENSITY)

    def read_masks(self, results: Results, size: tuple[int, int]) -> np.ndarray:
        """Rasterize the person boxes of a decoded clip as bool `[T, H, W]`, where `size` is `(H, W)`."""
        if "reduced" in results:
            raise InputError("ActorCutMix needs whole videos as exemplars, since its boxes are those of all frames.")
        file = self.boxes / f"{results['name']}.json"
        indices = results["frame_inds"].ravel()
        masks = read_box_masks(file, indices, results["total_frames"], size, results["original_shape"])
        return np.stack(masks)
