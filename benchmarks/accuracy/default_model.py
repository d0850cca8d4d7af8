"""Measure the test accuracy of the presets and their baselines on real footage, and ablate the feature blocks.

python -m benchmarks.accuracy.default_model data/twocam data/forest10 data/arid6 data/ucf9 --out runs

Every row goes by the top score, unless it says "with rejection". One clip at a time means without references.
Features are kept in `--out` and in the cache, so a second call resumes the first. These are test splits: do not tune
hyperparameters on the output.
"""

import argparse
from collections import defaultdict
from pathlib import Path

import numpy as np
import torch

from benchmarks.common.subsets import get_top_classes
from benchmarks.common.vjepa_baseline import VJEPABaseline, fit_and_predict
from benchmarks.common.whole_frame_baseline import predict_with_baselines
from bgdebias import Classifier, fit
from bgdebias.checkpoint import Checkpoint
from bgdebias.closed_form import HeldOutCameraHead
from bgdebias.closed_form.presets import PRESETS
from bgdebias.closed_form.training import extract_features
from bgdebias.data import ClipTable
from bgdebias.data.readers import SourceOptions
from bgdebias.data.readers.loading import read_clips
from bgdebias.data.validation import get_camera_key
from bgdebias.evaluation.classification import get_cluster_ids
from bgdebias.evaluation.confidence_intervals import estimate_proportion, format_estimate
from bgdebias.utils.formatting import Table
from bgdebias.vision.tracked_views import TRACKED_MOTION_BLOCKS

# The methods that run by default. "peer" is the V-JEPA 2 probe of `vjepa_baseline`.
DEFAULT_METHODS = (*PRESETS, *(f"{preset}-baseline" for preset in PRESETS))
METHODS = (*DEFAULT_METHODS, "peer")
# For each row of the table, the predicted class of each test clip, or "" for none.
PredictionsByMethod = dict[str, list[str]]


def predict_with_peer(source: Path, train: ClipTable, test: ClipTable, output_directory: Path) -> PredictionsByMethod:
    baseline = VJEPABaseline()

    def load_features(path: str) -> np.ndarray:
        feature_path = output_directory / f"{Path(path).relative_to(source)}.npy"
        if not feature_path.exists():
            feature_path.parent.mkdir(parents=True, exist_ok=True)
            np.save(feature_path, baseline.extract_features(Path(path)))
        return np.load(feature_path)

    features, test_features = (np.stack([load_features(clip.path) for clip in table.clips]) for table in (train, test))
    labels = fit_and_predict(features, np.array([clip.label for clip in train.clips]), test_features)
    return {"The peer": [train.classes[label] for label in labels]}


def predict_with_preset(classifier: Classifier, test: ClipTable, name: str, single_clips: bool) -> PredictionsByMethod:
    """Predict `test` with its clips as one another's references and, if `single_clips`, also without references."""
    results = list(classifier.bind_source(test).predict(test.clips))
    predictions = {
        name: get_top_classes(results),
        f"{name}, with rejection": ["".join(result.labels) for result in results],
    }
    if single_clips:
        results = list(classifier.bind_source(test.replace_clips([])).predict(test.clips))
        predictions[f"{name}, one clip at a time"] = get_top_classes(results)
    return predictions


def ablate_blocks(classifier: Classifier, model_path: Path, test: ClipTable, name: str) -> PredictionsByMethod:
    """Refit the head with each encoder block alone and without it. The optical-flow blocks count as one."""
    classifier.model.restore_observed(Checkpoint.read(model_path).observed)
    features = extract_features(classifier.model, classifier.config, test.clips, workers=None).float()
    all_blocks, predictions = classifier.model.cls_head.blocks, {}
    groups = {block: [block] for block in all_blocks if block not in TRACKED_MOTION_BLOCKS}
    groups["the flow"] = [block for block in all_blocks if block in TRACKED_MOTION_BLOCKS]
    for group, blocks in groups.items():
        other_blocks = [block for block in all_blocks if block not in blocks]
        predictions[f"{name}, {group} alone"] = predict_with_blocks(classifier, features, blocks)
        predictions[f"{name}, all but {group}"] = predict_with_blocks(classifier, features, other_blocks)
    return predictions


def predict_with_blocks(classifier: Classifier, features: torch.Tensor, block_names: list[str]) -> list[str]:
    """Refit the classifier's head on `block_names` alone, and return the top class of `features` `[N, D]`."""
    full_head = classifier.model.cls_head
    is_kept = torch.cat([torch.full((width,), name in block_names) for name, width in full_head.blocks.items()])
    head = HeldOutCameraHead(
        full_head.num_classes,
        blocks={name: width for name, width in full_head.blocks.items() if name in block_names},
        shrinkage={name: full_head.settings.shrinkage[name] for name in block_names},
        trusted=[name for name in full_head.settings.trusted if name in block_names],
        by_direction=full_head.settings.by_direction,
    ).eval()
    training_set = full_head.training_set.infer_unknown_cameras(full_head.scene_width)
    head.add_samples(training_set._replace(features=training_set.features[:, is_kept]))
    head.fit()
    top_labels = head.seen[head.score(features[:, None, is_kept]).argmax(dim=1)]
    return [classifier.label_names[label] for label in top_labels]


def format_metrics(test: ClipTable, predicted_names: list[str]) -> list[str]:
    """Format the accuracy, that of the worst pair of class and camera, and the fraction of clips without a label."""
    is_correct = np.array([test.classes[clip.label] for clip in test.clips]) == predicted_names
    hits_by_group = defaultdict(list)
    for clip, is_hit in zip(test.clips, is_correct, strict=True):
        hits_by_group[clip.label, get_camera_key(clip)].append(is_hit)
    worst_hits = min(hits_by_group.values(), key=lambda hits: (np.mean(hits), -len(hits)))
    return [
        format_estimate(estimate_proportion(is_correct, get_cluster_ids(test.clips))),
        f"{np.mean(worst_hits):.1%} of {len(worst_hits)}",
        f"{predicted_names.count('') / len(predicted_names):.1%}",
    ]


def main(sources: list[Path], methods: list[str], single_clips: bool, ablate: bool, output_directory: Path) -> None:
    output_directory = output_directory.resolve()
    for source in map(Path.resolve, sources):
        table = read_clips(SourceOptions(source))
        train, test = table.exclude_test_clips(), table.select_test_clips()
        predictions: PredictionsByMethod = {}
        if "peer" in methods:
            predictions |= predict_with_peer(source, train, test, output_directory / "peer" / source.name)
        for preset in PRESETS:
            if f"{preset}-baseline" in methods:
                predictions |= predict_with_baselines(train, test, preset)
            if preset in methods:
                name, model_path = f"--preset {preset}", output_directory / preset / f"{source.name}.pth"
                classifier = fit(source, model_path, preset=preset, overwrite=True)
                predictions |= predict_with_preset(classifier, test, name, single_clips)
                if ablate:
                    predictions |= ablate_blocks(classifier, model_path, test, name)
        rows = [[name, *format_metrics(test, names)] for name, names in predictions.items()]
        header = [f"{source.name}, {len(test.clips)} clips", "Accuracy", "Worst pair of class and camera", "No label"]
        print(Table(header, rows).to_markdown(), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sources", type=Path, nargs="+", help="directories, each with its own test split")
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=DEFAULT_METHODS, help="default: all but peer")
    parser.add_argument("--single-clips", action="store_true", help="also predict one test clip at a time")
    parser.add_argument("--ablate", action="store_true", help="also refit each preset with and without each block")
    parser.add_argument(
        "--out", dest="output_directory", type=Path, default=Path("work_dirs/footage"), help="default: %(default)s"
    )
    main(**vars(parser.parse_args()))
