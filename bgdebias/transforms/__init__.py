"""Pipeline transforms. They use mmaction2's keys, keep `imgs` uint8, and work after any upstream decoder."""

from .actor import ActorCrop, ActorSwap
from .background import BackgroundBlend, BackgroundDebias, TMFBackground
from .loading import SampleActiveFrames, VideoDecode, VideoInit
from .mixing import ActorCutMix, VideoMix
from .motion import Brighten, DescribeMotion, HighlightMotion
from .randaugment import VideoRandAug
from .watching import TrackActors, WatchActor

__all__ = [
    "ActorCrop",
    "ActorCutMix",
    "ActorSwap",
    "BackgroundBlend",
    "BackgroundDebias",
    "Brighten",
    "DescribeMotion",
    "HighlightMotion",
    "SampleActiveFrames",
    "TMFBackground",
    "TrackActors",
    "VideoDecode",
    "VideoInit",
    "VideoMix",
    "VideoRandAug",
    "WatchActor",
]
