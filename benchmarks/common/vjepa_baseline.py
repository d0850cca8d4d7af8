"""The baseline for the default model, which is what a user would write without bgdebias. The tables call it "the peer".

It is a linear probe: V-JEPA 2 in float32 on 16 whole frames of 128 pixels, mean-pooled, and logistic regression.
"""

from pathlib import Path

import cv2
import decord
import numpy as np
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from transformers import AutoModel

MODEL_NAME = "facebook/vjepa2-vitl-fpc64-256"
FRAME_COUNT = 16
FRAME_SIZE_PX = 128
MEAN, STD = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])


class VJEPABaseline:
    def __init__(self) -> None:
        self.model = AutoModel.from_pretrained(MODEL_NAME, crop_size=FRAME_SIZE_PX).eval()

    @torch.inference_mode()
    def extract_features(self, path: Path) -> np.ndarray:
        """Return the mean token of a video, `[1024]`."""
        video = decord.VideoReader(str(path))
        frame_indices = ((np.arange(FRAME_COUNT) + 0.5) * len(video) / FRAME_COUNT).astype(int)
        frames = video.get_batch(frame_indices).asnumpy()
        resized_frames = np.stack(
            [cv2.resize(frame, (FRAME_SIZE_PX, FRAME_SIZE_PX), interpolation=cv2.INTER_AREA) for frame in frames]
        )
        pixels = torch.from_numpy((resized_frames / 255 - MEAN) / STD).float().permute(0, 3, 1, 2)
        return self.model.get_vision_features(pixels[None])[0].mean(dim=0).numpy()


def fit_and_predict(features: np.ndarray, labels: np.ndarray, test_features: np.ndarray) -> np.ndarray:
    """Fit a logistic regression on standardized `features` `[N, D]`, and return the label of each test clip."""
    regression = make_pipeline(StandardScaler(), LogisticRegression(max_iter=5000))
    return regression.fit(features, labels).predict(test_features)
