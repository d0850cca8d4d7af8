"""What `fit`, `learn` and `evaluate` share: writing a model with its config, and scoring a labeled test set.

Shapes: N clips.
"""

import hashlib
import json
import logging
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from mmengine import Config

from ..checkpoint import FORMAT_VERSION, Checkpoint, get_encoder_configs
from ..classifier import Classifier
from ..data import ClipTable, is_blank
from ..data.readers.tables import HELD_OUT_TABLE_SUFFIX
from ..data.training_record import TrainingRecord
from ..errors import InputError, VideoError
from ..evaluation.classification import PredictionSet, format_site_overlap, get_cluster_ids
from ..evaluation.summaries import (
    MAX_PRINTED_CLASS_COUNT,
    format_fit_diagnostics,
    format_metrics,
)
from ..inference import get_test_pipeline, log_time_estimate, remove_backgrounds
from ..utils.files import (
    StrPath,
    atomic_write,
    atomic_write_group,
    check_output_paths,
    hash_file,
    hash_value,
    write_text,
)
from ..utils.formatting import format_truncated_list
from ..utils.parallel import track_progress

logger = logging.getLogger(__name__)

# The first line of a generated config is the prefix, the command's name and the suffix.
CONFIG_HEADER_PREFIX = "# Written by `bgdebias "
CONFIG_HEADER_SUFFIX = "`, for `bgdebias audit` and for mmaction2's init_recognizer.\n"
# The last line of a generated config is this prefix and the hash of the preceding text.
CHECKSUM_PREFIX = "\n# Checksum, by which bgdebias detects edits: "
# The config of a model from `fit` has this prefix and the SHA-256 of its held-out table before that line.
TABLE_CHECKSUM_PREFIX = "\n# Checksum of the held-out table: "
# The keys of `train_cfg` that refer to the files of one training run.
RUN_SPECIFIC_KEYS = ("checkpoint", "exemplars", "start_from", "pool_without")
LEAKAGE_HINT = "A test needs clips that the model has not seen, ideally from other sites."


def check_model_outputs(output_path: Path, overwrite: bool, inputs: Sequence[StrPath] = ()) -> None:
    """Fail early if the model or the config beside it cannot be written, and create their directory."""
    if output_path.suffix != ".pth" or output_path.is_dir():
        raise InputError(f"--out must name a .pth file, got {output_path}")
    check_output_paths([output_path], overwrite, inputs)
    config_path = output_path.with_suffix(".py")
    if config_path.exists() and not _is_generated_config(config_path):
        raise InputError(
            f"The new model's config would replace {config_path}, which bgdebias did not write. Choose another --out."
        )
    check_output_paths([config_path], False, may_replace=_is_generated_config if overwrite else _is_unedited_config)
    output_path.parent.mkdir(parents=True, exist_ok=True)
    tempfile.TemporaryFile(dir=output_path.parent).close()  # Verify the write permission.


def _is_generated_config(path: Path) -> bool:
    return path.read_bytes().startswith(CONFIG_HEADER_PREFIX.encode())


def _is_unedited_config(path: Path) -> bool:
    """Verify the checksum. An unedited config without its model, as after a crash, is safe to replace."""
    text, _, checksum = path.read_text(encoding="utf-8", errors="replace").rpartition(CHECKSUM_PREFIX)
    return checksum.strip() == hash_value(text)


def get_held_out_table_path(model_path: Path) -> Path:
    """Return the path of the table with the held-out predictions of the model at `model_path`."""
    return model_path.with_name(model_path.stem + HELD_OUT_TABLE_SUFFIX)


def check_held_out_table_output(model_path: Path, overwrite: bool) -> None:
    """Fail early if the held-out table cannot be written. Like the config, it is safe to replace while unedited."""
    config_path = model_path.with_suffix(".py")

    def is_unedited_table(path: Path) -> bool:
        if not (path.is_file() and config_path.is_file()):
            return False
        return TABLE_CHECKSUM_PREFIX + hash_file(path) in config_path.read_text(encoding="utf-8", errors="replace")

    check_output_paths([get_held_out_table_path(model_path)], overwrite, may_replace=is_unedited_table)


def make_checkpoint_contents(model: Any, record: TrainingRecord, metrics: dict[str, Any] | None) -> dict[str, Any]:
    """Build the checkpoint of a closed-form model, except for its `meta`."""
    observed = [observer.observed for observer in model.observers]
    return dict(state_dict=model.state_dict(), observed=observed, figures=metrics, **record.to_stored())


def write_model(
    output_path: Path,
    command_name: str,
    config: Config,
    classes: Sequence[str],
    contents: dict[str, Any],
    held_out_table: str | None = None,
) -> Checkpoint:
    """Write a self-contained checkpoint and, beside it, a config for mmaction2's tools.

    The checkpoint appears last, so that a crash leaves no file that the same command would not replace.

    Args:
        classes: The name of each label.
        contents: The checkpoint, except for its `meta`.
        held_out_table: The text of a CSV file to write at `get_held_out_table_path`.
    """
    portable_config = _make_portable_config(config)
    inference_keys = ("default_scope", "custom_imports", "model", "test_pipeline")
    inference_config = Config({key: portable_config[key] for key in inference_keys})
    text = f"{CONFIG_HEADER_PREFIX}{command_name}{CONFIG_HEADER_SUFFIX}{inference_config.pretty_text}"
    dataset_meta = dict(classes=list(classes))
    meta = dict(format_version=FORMAT_VERSION, cfg=text, config=portable_config, dataset_meta=dataset_meta)
    checkpoint = Checkpoint(output_path, dict(contents, meta=meta))
    table_bytes = None if held_out_table is None else held_out_table.encode(errors="backslashreplace")
    if table_bytes is not None:
        text += TABLE_CHECKSUM_PREFIX + hashlib.sha256(table_bytes).hexdigest()
    with atomic_write_group():
        write_text(output_path.with_suffix(".py"), f"{text}{CHECKSUM_PREFIX}{hash_value(text)}\n")
        if table_bytes is not None:
            with atomic_write(get_held_out_table_path(output_path)) as file:
                file.write(table_bytes)
        checkpoint.write()
    return checkpoint


def _make_portable_config(config: Config) -> dict[str, Any]:
    """Keep what inference and `learn` need, without the paths of videos and pretrained weights."""
    values = config.to_dict()
    backbone = values["model"]["backbone"]
    if backbone.get("pretrained"):
        backbone["pretrained"] = None
    for encoder in get_encoder_configs(values["model"]).values():
        architecture = json.loads(encoder["architecture"])
        architecture.pop("_name_or_path", None)
        encoder["architecture"] = json.dumps(architecture, indent=2)
        if Path(encoder["name"]).is_absolute():
            encoder["name"] = Path(encoder["name"]).name
    loader = values["train_dataloader"]
    return dict(
        default_scope="mmaction",
        custom_imports=dict(imports=["bgdebias"]),
        model=values["model"],
        test_pipeline=Config(dict(steps=get_test_pipeline(config))).to_dict()["steps"],
        train_dataloader=dict(batch_size=loader["batch_size"], dataset=dict(pipeline=loader["dataset"]["pipeline"])),
        train_cfg={key: value for key, value in values["train_cfg"].items() if key not in RUN_SPECIFIC_KEYS},
        optim_wrapper=values["optim_wrapper"],
        param_scheduler=values.get("param_scheduler"),
    )


def format_validation_report(
    metrics: Mapping[str, Any] | None, max_class_count: int | None = MAX_PRINTED_CLASS_COUNT
) -> str:
    """Format the result of `validate_on_held_out_sites` for the console. See `format_metrics` for `max_class_count`."""
    if metrics is None:
        return "No clip could be held out, so nothing shows how well the model does."
    sites = "sites, as guessed from their looks," if metrics["head"]["cameras_guessed"] else "sites"
    if not metrics["by_class"]:
        lines = [
            f"The {sites} allow no estimate of the accuracy at a new site: {metrics['estimate_obstacle']}.",
            "Label each class at more sites, or test the model on clips from other sites with `bgdebias evaluate`.",
        ]
    else:
        lines = [
            f"For a test, the model was made again several times, each time with some {sites} set aside to be scored.",
            format_metrics(metrics, max_class_count),
            format_site_overlap(metrics["footing"]),
        ]
    return "\n".join([*lines, *format_fit_diagnostics(metrics["head"])])


class TableResult(NamedTuple):
    """The result of `predict_table`.

    Attributes:
        predictions: The predictions and the targets, with one column for each of the classifier's `classes`.
        is_unknown: `Prediction.unknown` of each clip, bool `[N]`.
        missing_actor_count: The number of clips with `Prediction.is_actor_missing`.
    """

    predictions: PredictionSet
    is_unknown: np.ndarray
    missing_actor_count: int


def predict_table(
    classifier: Classifier, table: ClipTable, workers: int | None, detections_path: StrPath | None = None
) -> TableResult:
    """Predict a labeled test set, whose clips are one another's references.

    Args:
        table: Clips with absolute paths, whose class names are spelled as the model's.
        detections_path: A MegaDetector file, whose boxes replace the references.

    Raises:
        InputError: `detections_path` is invalid, or the model cannot use it.
        VideoError: A clip cannot be read.
    """
    classifier = classifier.bind_source(table, detections_path)
    targets, predicted, scores, is_unknown, missing_actor_count = [], [], [], [], 0
    clips = remove_backgrounds(table.clips)
    log_time_estimate(classifier.model, classifier.reader, clips)
    predictions = track_progress(classifier.predict(clips, workers=workers), "Testing", len(clips))
    for prediction, clip in zip(predictions, clips, strict=True):
        if prediction.error:
            raise VideoError(prediction.error)
        true_names = table.get_class_names(clip)
        targets.append([name in true_names for name in classifier.classes])
        predicted.append([name in prediction.labels for name in classifier.classes])
        scores.append(list(prediction.scores.values()))
        is_unknown.append(prediction.unknown)
        missing_actor_count += prediction.is_actor_missing
    prediction_set = PredictionSet(
        classes=classifier.classes,
        targets=np.array(targets),
        predicted=np.array(predicted),
        scores=np.array(scores),
        groups=np.array(get_cluster_ids(table.clips)),
        multi_label=classifier.is_multi_label,
    )
    return TableResult(prediction_set, np.array(is_unknown), missing_actor_count)


def get_non_blank_mask(table: ClipTable) -> np.ndarray:
    """Return whether each clip has any label other than `blank`, bool `[N]`."""
    return np.array([any(not is_blank(name) for name in table.get_class_names(clip)) for clip in table.clips])


def get_evaluable_mask(predictions: PredictionSet, table: ClipTable) -> np.ndarray:
    """Return whether the model could predict each clip's true labels, bool `[N]`, and log how many it could not.

    Raises:
        InputError: No clip is evaluable.
    """
    label_counts = predictions.targets.sum(axis=1)
    is_unknown_class = (label_counts == 0) & np.array([bool(clip.labels) for clip in table.clips])
    if predictions.multi_label:  # Without a `blank` class, the correct prediction for a blank clip is no label.
        is_unknown_class &= get_non_blank_mask(table)
    if is_unknown_class.any():
        names = {name for row in np.flatnonzero(is_unknown_class) for name in table.get_class_names(table.clips[row])}
        message = (
            f"{is_unknown_class.sum():,} test clips are of classes that the model does not know "
            f"({format_truncated_list(sorted(names))})"
        )
        if is_unknown_class.all():
            raise InputError(f"All {message}. It knows {format_truncated_list(predictions.classes)}.")
        logger.warning(f"{message}, and are not counted.")
    if predictions.multi_label:
        return ~is_unknown_class
    if not (label_counts == 1).any():
        raise InputError("The model gives each clip one label, and no test clip has exactly one.")
    if skipped_count := int(((label_counts != 1) & ~is_unknown_class).sum()):
        logger.warning(
            f"The model gives each clip one label, so {skipped_count:,} test clips with none or several are not "
            "counted."
        )
    return label_counts == 1
