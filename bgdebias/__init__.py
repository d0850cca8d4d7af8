"""Background debiasing for video action recognition. Importing the package registers its components with mmaction2."""

from . import compat

compat.apply_patches()

from . import (
    closed_form,
    config,
    data,
    debiasing,
    engine,
    evaluation,
    incremental,
    mmaction_tools,
    models,
    paired,
    transforms,
)
from .classifier import Classifier, Prediction
from .commands.audit import audit
from .commands.detect import detect
from .commands.evaluate import evaluate
from .commands.events import events
from .commands.fit import fit
from .commands.info import info
from .commands.learn import learn
from .commands.predict import predict
from .commands.prepare import prepare
from .commands.review import review
from .commands.scan import scan
from .data.datasets import patch_background_pool_binding
from .debiasing import FAME, StillMix
from .engine.startup import install_startup_checks
from .errors import InputError, VideoError
from .incremental import IncrementalHook, IncrementalTrainLoop
from .models import IncrementalRecognizer, LatentSubtractionRecognizer, LSCHead, NCALoss
from .paired import PairedVideoDataset
from .transforms import (
    ActorCrop,
    ActorSwap,
    BackgroundBlend,
    BackgroundDebias,
    HighlightMotion,
    TMFBackground,
    TrackActors,
    VideoRandAug,
    WatchActor,
)
from .utils.logs import configure_logging
from .video import read_frames
from .vision.background import extract_background
from .vision.median import temporal_median
from .vision.segmentation import find_actor
from .vision.tracking import actor_box

config.patch_base_config_lookup()
mmaction_tools.patch_mmaction_tools()
patch_background_pool_binding()
install_startup_checks()

configure_logging()

__version__ = "0.2.0"

__all__ = [
    "FAME",
    "ActorCrop",
    "ActorSwap",
    "BackgroundBlend",
    "BackgroundDebias",
    "Classifier",
    "HighlightMotion",
    "IncrementalHook",
    "IncrementalRecognizer",
    "IncrementalTrainLoop",
    "InputError",
    "LSCHead",
    "LatentSubtractionRecognizer",
    "NCALoss",
    "PairedVideoDataset",
    "Prediction",
    "StillMix",
    "TMFBackground",
    "TrackActors",
    "VideoError",
    "VideoRandAug",
    "WatchActor",
    "actor_box",
    "audit",
    "closed_form",
    "data",
    "debiasing",
    "detect",
    "engine",
    "evaluate",
    "evaluation",
    "events",
    "extract_background",
    "find_actor",
    "fit",
    "incremental",
    "info",
    "learn",
    "models",
    "paired",
    "predict",
    "prepare",
    "read_frames",
    "review",
    "scan",
    "temporal_median",
    "transforms",
]
