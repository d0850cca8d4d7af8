"""The strongest simple baseline: a preset's encoders on brightened whole frames, under a tuned logistic regression.

Shapes: N clips, D features, K classes.
"""

import functools
import warnings
from collections import Counter
from collections.abc import Sequence

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import StratifiedKFold
from sklearn.preprocessing import StandardScaler

from bgdebias.closed_form.presets import PRESETS
from bgdebias.data import Clip, ClipTable
from bgdebias.data.validation import get_camera_key
from bgdebias.inference import prepare_for_inference
from bgdebias.models import HubEncoder
from bgdebias.models.preprocessing import IMAGENET_MEAN, IMAGENET_STD
from bgdebias.utils.parallel import track_progress
from bgdebias.video.disk_cache import ARRAY_CODEC, disk_cached
from bgdebias.video.reader import VideoReader
from bgdebias.vision.illumination import brighten_clip

# The width and the height of an image encoder's frames. A video encoder gets the size that it has in the preset.
IMAGE_SIZE_PX = (224, 168)
# The candidates for scikit-learn's `C`, and the number of folds that choose among them.
INVERSE_PENALTIES = np.logspace(-4, 2, 7)
FOLD_COUNT = 5


@functools.cache
def load_encoder(name: str, frame_count: int) -> HubEncoder:
    return prepare_for_inference(HubEncoder(name, frame_count, fast=True), device=None)


@disk_cached("whole-frame baseline", version=1, codec=ARRAY_CODEC)
def encode_video(path: str, encoder_name: str, frame_count: int, size: tuple[int, int]) -> np.ndarray:
    """Return the mean class token and the mean patch token of a whole video, each of unit length, concatenated."""
    encoder = load_encoder(encoder_name, frame_count)
    frames = VideoReader(path).sample_frames(
        frame_count, transform=lambda frame: cv2.resize(frame, size, interpolation=cv2.INTER_AREA)
    )
    pixels = (np.stack(brighten_clip(frames)) - IMAGENET_MEAN) / IMAGENET_STD
    with torch.inference_mode():
        tokens = encoder(torch.from_numpy(pixels).permute(0, 3, 1, 2).to(encoder.input_statistics)).float().cpu()
    return F.normalize(torch.stack([tokens[:, 0].mean(dim=0), tokens[:, 1:].mean(dim=(0, 1))])).flatten().numpy()


def extract_features(clips: Sequence[Clip], preset: str) -> np.ndarray:
    """Concatenate the features `[N, D]` of the preset's encoders, for whole videos with absolute paths."""
    actor = PRESETS[preset]
    image_encoder = actor.scene or actor
    inputs = [(image_encoder.name, image_encoder.frames, IMAGE_SIZE_PX)]
    video_encoders = [spec for spec in (actor, actor.semantics) if spec and spec is not image_encoder]
    inputs += [(spec.name, spec.frames, (spec.side, spec.side)) for spec in video_encoders]
    rows = (np.concatenate([encode_video(clip.path, *arguments) for arguments in inputs]) for clip in clips)
    return np.stack(list(track_progress(rows, "Encoding whole frames", len(clips))))


def compute_group_weights(clips: Sequence[Clip]) -> np.ndarray:
    """Compute weights `[N]` with a mean of 1, under which each pair of class and camera counts equally."""
    groups = [(clip.label, get_camera_key(clip)) for clip in clips]
    counts = Counter(groups)
    return np.array([len(groups) / (len(counts) * counts[group]) for group in groups])


def fit_tuned_regression(features: np.ndarray, labels: np.ndarray, weights: np.ndarray) -> LogisticRegression:
    """Fit with the penalty that has the best weighted accuracy in cross-validation. The log loss breaks ties.

    `LogisticRegressionCV` cannot score a class that a training fold lacks, such as a species with one clip.
    """
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The least populated class")
        splitter = StratifiedKFold(min(FOLD_COUNT, np.bincount(labels).max()), shuffle=True, random_state=0)
        folds = list(splitter.split(features, labels))

    def fit_regression(inverse_penalty: float, rows: np.ndarray) -> LogisticRegression:
        return LogisticRegression(C=inverse_penalty, max_iter=2000).fit(features[rows], labels[rows], weights[rows])

    def score_penalty(inverse_penalty: float) -> tuple[float, float]:
        probabilities = np.zeros((len(labels), labels.max() + 1))
        for training_rows, held_out_rows in folds:
            regression = fit_regression(inverse_penalty, training_rows)
            probabilities[held_out_rows[:, None], regression.classes_] = regression.predict_proba(
                features[held_out_rows]
            )
        log_likelihoods = np.log(probabilities[np.arange(len(labels)), labels].clip(min=1e-6))
        return round(weights @ (probabilities.argmax(axis=1) == labels), 6), weights @ log_likelihoods

    return fit_regression(max(INVERSE_PENALTIES, key=score_penalty), np.arange(len(labels)))


def predict_with_baselines(train: ClipTable, test: ClipTable, preset: str) -> dict[str, list[str]]:
    """Return the class name of each test clip, by the baseline without and with group weights."""
    features, test_features = (extract_features(table.clips, preset) for table in (train, test))
    scaler, labels = StandardScaler().fit(features), np.array([clip.label for clip in train.clips])
    predictions = {}
    for name, weights in (("", np.ones(len(labels))), (", group weights", compute_group_weights(train.clips))):
        regression = fit_tuned_regression(scaler.transform(features), labels, weights)
        predicted_labels = regression.predict(scaler.transform(test_features))
        predictions[f"Whole frames, {preset}{name}"] = [train.classes[label] for label in predicted_labels]
    return predictions
