"""`bgdebias info`: what a checkpoint has learned, and how well. It reads the stored values, and builds no model."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from mmaction.registry import TRANSFORMS

from ..checkpoint import Checkpoint
from ..data.training_record import UNKNOWN_SITE_ID
from ..evaluation.classification import format_site_overlap
from ..evaluation.summaries import format_fit_diagnostics, format_metrics
from ..inference import get_test_pipeline
from ..utils.files import StrPath
from ..utils.formatting import Table
from .model_io import format_validation_report


def info(model: StrPath) -> dict[str, Any]:
    """Print a model's classes, clip counts, encoders, validation metrics and format version.

    Args:
        model: The path of a checkpoint of any release, from `fit`, `learn` or a training run.

    Returns:
        The same facts, under the keys that docs/reference.md describes.

    Example:
        >>> bgdebias.info("model.pth")["classes"]  # doctest: +SKIP
        ['blank', 'climb', 'walk']
    """
    checkpoint = Checkpoint.read(model)
    config, record = checkpoint.get_config(), checkpoint.record
    steps = get_test_pipeline(config) if "test_dataloader" in config or "test_pipeline" in config else []
    classes = _list_learned_classes(checkpoint)
    clip_counts = Counter(name for names in record.labels.values() for name in names)
    summary = dict(
        format_version=checkpoint.meta["format_version"],
        model_type=config.model.type,
        encoders=_get_encoder_names(config.model),
        uses_detections=any(getattr(TRANSFORMS.get(step["type"]), "uses_detections", False) for step in steps),
        classes=classes,
        multi_label=bool(config.model.cls_head.get("multi_class")),
        clips=len(record.labels),
        clips_by_class={name: clip_counts[name] for name in classes},
        sites=len(record.site_ids - {UNKNOWN_SITE_ID}),
        metrics=checkpoint.metrics,
    )
    print(_format_summary(summary))
    print(_format_validation(checkpoint))
    return summary


def _list_learned_classes(checkpoint: Checkpoint) -> list[str]:
    """List the classes in label order, without those of the tasks that an incremental run has not begun."""
    weights, classes = checkpoint.weights, checkpoint.classes
    if "cls_head.num_seen" not in weights:
        return classes
    seen_labels = weights["cls_head.class_order"][: int(weights["cls_head.num_seen"])]
    return [classes[label] for label in sorted(seen_labels.tolist())]


def _get_encoder_names(model_config: Mapping[str, Any]) -> dict[str, str]:
    """Name each pretrained encoder and the backbone, by its key in `model_config`."""
    names = {}
    for key, component in model_config.items():
        if isinstance(component, Mapping) and (key == "backbone" or "name" in component):
            depth = f"-{component['depth']}" if "depth" in component else ""
            names[key] = component.get("name") or f"{component['type']}{depth}"
    return names


def _format_summary(summary: Mapping[str, Any]) -> str:
    sites = f"{summary['sites']:,} known sites" if summary["sites"] else "sites that are not recorded"
    lines = [
        f"Format version: {summary['format_version']}",
        f"Model: {summary['model_type']}, with {'any number of labels' if summary['multi_label'] else 'one label'} "
        "for each clip",
        f"Encoders: {', '.join(f'{name} ({key})' for key, name in summary['encoders'].items())}",
        f"Uses references and --detections: {'yes' if summary['uses_detections'] else 'no'}",
        f"Learned: {len(summary['classes']):,} classes, from {summary['clips']:,} clips at {sites}",
    ]
    rows = [[name, f"{clip_count:,}"] for name, clip_count in summary["clips_by_class"].items()]
    return "\n".join([*lines, Table(["Class", "Training clips"], rows).to_text()])


def _format_validation(checkpoint: Checkpoint) -> str:
    """Format the cross-validation of `fit` or `learn`, or else the evaluation after a run's last finished task."""
    if held_out_metrics := checkpoint.contents.get("figures"):
        return format_validation_report(held_out_metrics, max_class_count=None)
    if (metrics := checkpoint.metrics) is None:
        return "The checkpoint stores no validation metrics. `bgdebias evaluate` measures them."
    lines = [f"Validation after task {len(checkpoint.results) - 1}:", format_metrics(metrics)]
    return "\n".join([*lines, format_site_overlap(metrics["footing"]), *format_fit_diagnostics(metrics["head"])])
