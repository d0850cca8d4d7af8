import numpy as np
import torch
import torch.nn.functional as F

from bgdebias.closed_form import HeldOutCameraHead, cross_validation
from bgdebias.closed_form.lda import LinearDiscriminant
from helpers.support import make_training_set

BLOCKS = dict(scene=16, action=256)


def draw_clips(rng, counts):
    """Draw `counts[camera][label]` clips. The camera shifts both blocks, and more than the class does."""
    cameras, labels = np.indices((2, 2)).reshape(2, -1).repeat(np.ravel(counts), axis=1)
    features = rng.normal(size=(len(labels), sum(BLOCKS.values())))
    features[:, [0, 16]] += 8 * cameras[:, None]
    features[:, 17] += 4.5 * labels
    return torch.tensor(features).float(), torch.tensor(labels), torch.tensor(cameras + 1)


def measure_worst_cell_accuracy(seed):
    rng = np.random.default_rng(seed)
    features, labels, cameras = draw_clips(rng, [[40, 5], [5, 40]])
    head = HeldOutCameraHead(2, BLOCKS, shrinkage=dict(action=20), trusted=["action"], by_direction=True).eval()
    head.add_samples(make_training_set(features, F.one_hot(labels), cameras, torch.arange(len(labels))))
    head.fit()
    features, labels, _ = draw_clips(rng, [[200, 200], [200, 200]])
    return float((head.score(features[:, None]).argmax(dim=1) == labels).view(4, -1).float().mean(dim=1).min())


def test_camera_offsets_raise_the_accuracy_of_the_minority_cells(monkeypatch):
    corrected = np.mean([measure_worst_cell_accuracy(seed) for seed in range(8)])
    monkeypatch.setattr(cross_validation, "fit_camera_offsets", lambda *args: LinearDiscriminant(0, 0))
    uncorrected = np.mean([measure_worst_cell_accuracy(seed) for seed in range(8)])
    assert corrected > uncorrected + 0.05
