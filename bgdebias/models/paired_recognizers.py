"""The baseline and the dual-stream model of Brookes et al., "The PanAf-FGBG Dataset", CVPR 2025.

The paper's models wrap any upstream backbone and head, and differ only in `extract_pair_features`. Those that subtract
the background are in `latent_subtraction.py`.

Shapes: `inputs` holds clips, `[N, views, C, H, W]` or `[N, views, C, T, H, W]` according to the preprocessor's
`format_shape`, or pairs of a foreground and a background clip, `[N, 2, views, ...]`. N counts clips, C channels and T
frames, and H x W is the frame size. A view is one frame for a 2D backbone, and one sampled clip for a 3D backbone.
"""

import copy
import itertools
from collections.abc import Sequence
from typing import Any

import torch
from mmaction.models import BaseHead, BaseRecognizer, BCELossWithLogits, CrossEntropyLoss
from mmaction.registry import MODELS
from mmaction.structures import ActionDataSample
from torch import Tensor, nn

from ..errors import InputError
from .weights import load_backbone_weights

DataSamples = Sequence[ActionDataSample] | None


@MODELS.register_module()
class ForegroundRecognizer(BaseRecognizer):
    """The baseline: a 2D or 3D recognizer whose multi-label scores are sigmoids, where mmaction2 applies a softmax.

    Args:
        pretrained: An mmaction2 checkpoint, as a file or a URL. Its backbone is loaded strictly.
        train_cfg, test_cfg: Accepted because upstream model configs have them. All views are run as one batch.

    Example:
        >>> model = ForegroundRecognizer(
        ...     backbone=dict(type="TSMBackbone", depth=18),
        ...     cls_head=dict(type="TSMHead", num_classes=14, in_channels=512),
        ... )
        >>> model.compute_probabilities(torch.zeros(2, 8, 3, 32, 32)).shape
        torch.Size([2, 14])
    """

    def __init__(
        self,
        backbone: dict[str, Any],
        cls_head: dict[str, Any],
        pretrained: str | None = None,
        data_preprocessor: dict[str, Any] | None = None,
        train_cfg: dict[str, Any] | None = None,
        test_cfg: dict[str, Any] | None = None,
    ) -> None:
        super().__init__(backbone, cls_head, None, train_cfg, test_cfg, data_preprocessor)
        incompatible_loss = CrossEntropyLoss if self.cls_head.multi_class else BCELossWithLogits
        if isinstance(self.cls_head.loss_cls, incompatible_loss):
            raise InputError(
                "cls_head takes BCELossWithLogits with multi_class=True, and CrossEntropyLoss without. "
                f"Got {type(self.cls_head.loss_cls).__name__} with multi_class={self.cls_head.multi_class}."
            )
        self.pretrained = pretrained

    @property
    def needs_background(self) -> bool:
        """Whether `inputs` must be pairs in the current mode and epoch."""
        return False

    def begin_epoch(self, epoch: int, max_epochs: int) -> None:
        """Update the settings that depend on the zero-based `epoch`. `PairHook` calls this."""

    def init_weights(self) -> None:
        is_initialized = self.backbone.is_init
        super().init_weights()
        if not is_initialized:
            self.load_pretrained()

    def load_pretrained(self) -> None:
        if self.pretrained:
            load_backbone_weights(self.backbone, self.pretrained)

    def extract_pair_features(self, foreground: Tensor, background: Tensor, use_background: Tensor) -> Any:
        """Compute the input of the head.

        Args:
            foreground: Clips, `[N, views, ...]`.
            background: Their background clips, of the same shape.
            use_background: `[N]`. 0 where the table's `skip` column disables the subtraction, and otherwise 1.
        """
        return self.backbone(foreground.flatten(0, 1))

    def extract_feat(
        self, inputs: Tensor, data_samples: DataSamples = None, **kwargs: Any
    ) -> tuple[Any, dict[str, Any]]:
        """Return the head's input, and the keyword arguments of its `forward`."""
        is_2d = self.data_preprocessor.format_shape == "NCHW"
        clip_ndim = 5 if is_2d else 6
        if inputs.ndim == clip_ndim + 1:
            foreground, background = inputs.unbind(1)
        elif self.needs_background:
            raise InputError(f"This {type(self).__name__} needs a background for each clip: use PairedVideoDataset.")
        else:
            foreground = background = inputs
        frame_count = foreground.shape[1]
        if frame_count % getattr(self.backbone, "num_segments", 1):
            raise InputError(f"The backbone has num_segments={self.backbone.num_segments}, for {frame_count} frames.")

        use_background = [True] * len(inputs)
        if data_samples:
            use_background = [not sample.get("skip", False) for sample in data_samples]
        features = self.extract_pair_features(foreground, background, inputs.new_tensor(use_background))
        head_kwargs = dict(num_segs=frame_count) if is_2d else {}
        return features, head_kwargs

    def loss(self, inputs: Tensor, data_samples: list[ActionDataSample], **kwargs: Any) -> dict[str, Tensor]:
        features, head_kwargs = self.extract_feat(inputs, data_samples)
        logits = self.cls_head(features, **head_kwargs).float()  # The upstream accuracy fails on bfloat16.
        if logits.shape[1] == 1:  # The upstream head would squeeze away the labels' class axis.
            labels = torch.stack([sample.gt_label for sample in data_samples])
            return dict(loss_cls=self.cls_head.loss_cls(logits, labels))
        return self.cls_head.loss_by_feat(logits, data_samples)

    def compute_probabilities(self, inputs: Tensor, data_samples: DataSamples = None) -> Tensor:
        """Return class probabilities averaged over the views, `[N, num_classes]`."""
        features, head_kwargs = self.extract_feat(inputs, data_samples)
        logits = self.cls_head(features, **head_kwargs).float().unflatten(0, (len(inputs), -1))
        view_probabilities = logits.sigmoid() if self.cls_head.multi_class else logits.softmax(dim=2)
        return view_probabilities.mean(dim=1)

    def predict(self, inputs: Tensor, data_samples: list[ActionDataSample], **kwargs: Any) -> list[ActionDataSample]:
        """Set `pred_score`, and `pred_label`: the top class, or if multi-label each class that scores at least 0.5."""
        for sample, score in zip(data_samples, self.compute_probabilities(inputs, data_samples), strict=True):
            sample.set_pred_score(score)
            if self.cls_head.multi_class:
                sample.set_pred_label((score >= 0.5).nonzero()[:, 0])
            else:
                sample.set_pred_label(score.argmax()[None])
        return data_samples


@MODELS.register_module()
class MLPHead(BaseHead):
    """A multilayer perceptron with ReLU activations, on pooled features `[N, in_channels]`.

    Args:
        hidden: The width of each hidden layer.

    Example:
        >>> MLPHead(num_classes=14, in_channels=32, hidden=[16])(torch.zeros(2, 32)).shape
        torch.Size([2, 14])
    """

    def __init__(self, num_classes: int, in_channels: int, hidden: Sequence[int] = (2048, 1024, 512), **kwargs: Any):
        super().__init__(num_classes, in_channels, **kwargs)
        widths = [in_channels, *hidden]
        blocks = (
            nn.Sequential(nn.Linear(in_features, out_features), nn.ReLU())
            for in_features, out_features in itertools.pairwise(widths)
        )
        self.layers = nn.Sequential(*blocks, nn.Linear(widths[-1], num_classes))

    def forward(self, features: Tensor, **kwargs: Any) -> Tensor:
        return self.layers(features)


@MODELS.register_module()
class DualStreamRecognizer(ForegroundRecognizer):
    """Late fusion (section 5.2): the head takes the concatenated pooled features of two trained backbones.

    Both backbones are frozen, including their batch norm statistics.

    Args:
        streams: Two checkpoints: of the model trained on foregrounds, and of the model trained on backgrounds.
    """

    def __init__(self, *args: Any, streams: Sequence[str], **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.streams = list(streams)
        self.backbone.requires_grad_(False)
        self.background_backbone = copy.deepcopy(self.backbone)

    @property
    def needs_background(self) -> bool:
        return True

    def load_pretrained(self) -> None:
        for backbone, source in zip((self.backbone, self.background_backbone), self.streams, strict=True):
            load_backbone_weights(backbone, source)

    def train(self, mode: bool = True) -> "DualStreamRecognizer":
        super().train(mode)
        self.backbone.eval()
        self.background_backbone.eval()
        return self

    def extract_pair_features(self, foreground: Tensor, background: Tensor, use_background: Tensor) -> Tensor:
        return torch.cat(
            [
                extract_pooled_features(self.backbone, foreground),
                extract_pooled_features(self.background_backbone, background),
            ],
            dim=1,
        )


def extract_pooled_features(backbone: nn.Module, clips: Tensor) -> Tensor:
    """Map `clips` `[N, views, ...]` to the last stage's features `[N, C]`, averaged over views, time and space.

    Example:
        >>> extract_pooled_features(nn.Conv2d(3, 16, kernel_size=3), torch.zeros(2, 8, 3, 32, 32)).shape
        torch.Size([2, 16])
    """
    maps = backbone(clips.flatten(0, 1))
    if isinstance(maps, tuple):
        maps = maps[-1]
    clip_count, view_count = clips.shape[:2]
    channel_count = maps.shape[1]
    return maps.reshape(clip_count, view_count, channel_count, -1).mean(dim=(1, 3))
