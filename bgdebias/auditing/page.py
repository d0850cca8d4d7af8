"""The outputs of an audit: the contents of `audit.json`, and the HTML page with example variants and their Grad-CAM."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ..data import normalize_site_name
from ..data.clips import group_by_site
from ..errors import get_first_line
from ..evaluation.audits import FORMAT_VERSION
from ..reporting import write_html_page
from ..utils.files import hash_value
from ..video.images import resize_frame
from ..vision.illumination import brighten_clip
from .clip_loader import ClipLoader, ClipVariant, SegmentedClip
from .gradcam import compute_gradcam
from .model_adapters import ModelAdapter, RecognizerAdapter
from .probes import format_swap_name, generate_variants
from .statistics import AuditResults
from .swap_plan import SwapPlan

logger = logging.getLogger(__name__)

# The page shows an example of this many classes: those with the highest reliance.
EXAMPLE_CLASS_COUNT = 4
# Larger example images are downscaled to this.
IMAGE_SHORT_SIDE_PX = 240


def summarize_audit(adapter: ModelAdapter, plan: SwapPlan, results: AuditResults, loader: ClipLoader) -> dict[str, Any]:
    """Build the keys of `audit.json` that describe all clips together."""
    clips, predictions = plan.clips.values(), results.predictions.values()
    mask_sources = {loader.get_mask_source(index, clip) for index, clip in plan.clips.items()}
    return dict(
        format_version=FORMAT_VERSION,
        model=adapter.name,
        checkpoint=adapter.checkpoint_hash,
        clips=len(clips),
        digest=hash_value(sorted(Path(clip.name).name for clip in clips)),
        seed=plan.seed,
        **results.compute_metrics(plan.clips),
        cameras=len(group_by_site(plan.clips)) or None,
        scenes=len(plan.scenes),
        cut_by=sorted(mask_sources),
        uncut=sum(not prediction.has_actor_mask for prediction in predictions),
        empty_clips=sum(bool(clip.background) for clip in clips),
        answers=len({prediction.by_variant["clip"] for prediction in predictions}),
    )


def write_audit_page(
    path: Path,
    summary: Mapping[str, Any],
    adapter: ModelAdapter,
    loader: ClipLoader,
    plan: SwapPlan,
    results: AuditResults,
) -> None:
    """Write the page for `summary`, the complete contents of `audit.json`. It decodes the example clips again."""
    # The page shows only an alias for each site, because a name may reveal the location of a camera.
    site_aliases = {normalize_site_name(row["name"]): row["label"] for row in summary["by_camera"]["cameras"]}
    examples = []
    for class_metrics in summary["classes"][:EXAMPLE_CLASS_COUNT]:
        index = _select_example_clip(results, class_metrics["label"])
        clip = plan.clips[index]
        site = site_aliases.get(normalize_site_name(clip.group_name))
        panels = _make_panels(index, adapter, loader, plan, results)
        examples.append(dict(class_metrics, file=Path(clip.path).name, site=site, panels=panels))
    write_html_page(path, "audit.html", audit=summary, examples=examples)


def _select_example_clip(results: AuditResults, label: int) -> int:
    """Select the clip of a class whose prediction followed the scene most often. Ties go to a correct prediction."""

    def get_sort_key(index: int) -> tuple[bool, int, bool]:
        prediction = results.predictions[index]
        return bool(prediction.by_scene), len(_list_followed_scenes(results, index)), prediction.is_correct()

    return max(results.list_class_clips(label), key=get_sort_key)


def _list_followed_scenes(results: AuditResults, index: int) -> list[int]:
    """List the scenes in which the clip's predicted label changed to the scene's class."""
    prediction, scene_classes = results.predictions[index], results.scene_classes[index]
    clip_label = prediction.by_variant["clip"]
    return [scene for scene, label in prediction.by_scene.items() if clip_label != label == scene_classes[scene]]


def _make_panels(
    index: int, adapter: ModelAdapter, loader: ClipLoader, plan: SwapPlan, results: AuditResults
) -> list[dict[str, Any]]:
    """Make a panel for the clip, its background and one swap, each with the prediction that the audit counted."""
    prediction = results.predictions[index]
    background_title = "An empty clip" if prediction.clip.background else "Its background"
    examples = [
        ("clip", "The clip", prediction.by_variant["clip"]),
        ("background", background_title, prediction.by_variant["background"]),
    ]
    if prediction.by_scene:
        scene = next(iter(_list_followed_scenes(results, index) or prediction.by_scene))
        title = f"In a scene whose answer is {adapter.classes[results.scene_classes[index][scene]]}"
        examples.append((format_swap_name(scene), title, prediction.by_scene[scene]))

    clip = loader.load_clip(index)
    variants = dict(generate_variants(index, clip, plan))
    panels = []
    for name, title, label in examples:
        frames = variants[name].frames
        (frame,) = brighten_clip([np.ascontiguousarray(resize_frame(frames[len(frames) // 2], IMAGE_SHORT_SIDE_PX))])
        heatmap = None if name == "background" else _try_gradcam(adapter, loader, clip, variants[name])
        panels.append(dict(title=title, frame=frame, heatmap=heatmap, prediction=adapter.classes[label]))
    return panels


def _try_gradcam(
    adapter: ModelAdapter, loader: ClipLoader, clip: SegmentedClip, variant: ClipVariant
) -> np.ndarray | None:
    """Compute the Grad-CAM image of a recognizer with a backbone and a head. Return None for any other model."""
    if not isinstance(adapter, RecognizerAdapter):
        return None
    if not (hasattr(adapter.model, "backbone") and hasattr(adapter.model, "cls_head")):
        return None
    try:
        return compute_gradcam(adapter.model, loader.pack_variant(clip, variant)).heatmap
    except Exception as error:  # The architecture is arbitrary, and a failed image must not discard a finished audit.
        logger.warning(f"The page has no Grad-CAM for this model: {type(error).__name__}: {get_first_line(error)}")
        return None
