"""The model of `fit`: features from a frozen backbone, and a linear head that is solved in closed form.

`training` is the entry point. A recognizer (`recognizers`) and its neck (`necks`) turn each clip into named blocks of
features, which a head (`heads`) collects in a `training_set`. `cross_validation` fits an `lda` for each block, combines
them by `stacking`, and calibrates `ood_detection` and `open_set`. `nested_validation` then estimates the accuracy at
new sites.

A block is a named, contiguous slice of the feature vector, and its width is its feature count. In this package, a
camera is a group of clips with one scene: their site if it is known (`Clip.group_name`), or else an inferred cluster.
"""

from .heads import ClosedFormHead, DiscriminantHead, HeldOutCameraHead
from .necks import ActorFeatures, MeanEmbedding, SceneAndActor, StageStatistics, TrackedActorFeatures
from .ranpac import RanPACHead
from .recognizers import ActorRecognizer, ClosedFormRecognizer, TrackedActorRecognizer

__all__ = [
    "ActorFeatures",
    "ActorRecognizer",
    "ClosedFormHead",
    "ClosedFormRecognizer",
    "DiscriminantHead",
    "HeldOutCameraHead",
    "MeanEmbedding",
    "RanPACHead",
    "SceneAndActor",
    "StageStatistics",
    "TrackedActorFeatures",
    "TrackedActorRecognizer",
]
