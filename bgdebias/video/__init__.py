"""Video decoding, encoding and caching. This package does no image analysis and does not import mmaction2."""

from .images import IMAGE_SUFFIXES, read_image, write_png
from .packet_index import VIDEO_SUFFIXES, read_packet_index
from .reader import VideoMetadata, VideoReader, frame_times, read_frames
from .writer import write_video

__all__ = [
    "IMAGE_SUFFIXES",
    "VIDEO_SUFFIXES",
    "VideoMetadata",
    "VideoReader",
    "frame_times",
    "read_frames",
    "read_image",
    "read_packet_index",
    "write_png",
    "write_video",
]
