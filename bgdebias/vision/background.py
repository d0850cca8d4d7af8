"""Background estimation by the temporal median: for video files through the disk cache, and for frames in memory.

A moving camera's frames are aligned on a panorama first. Where the actor's masks are known, it is left out of the
median, and the scene that it hides throughout is inpainted.
"""

import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from ..utils.files import StrPath
from ..video.disk_cache import disk_cached
from ..video.fingerprint import ensure_file_unchanged
from ..video.frame_cache import load_frames
from ..video.images import (
    FrameSize,
    decode_image,
    decode_jpeg,
    encode_jpeg,
    encode_png,
    iter_images,
    read_image,
    resize_frame,
)
from ..video.packet_index import read_packet_index
from ..video.reader import VideoReader, sample_uniform_indices, stack_frames
from .camera_motion import compute_coverage_mask, estimate_camera_motion, is_camera_fixed
from .image_ops import (
    ImageSequence,
    composite,
    compute_gradient_magnitude,
    compute_max_abs_channel,
    dilate_mask,
    make_square_kernel,
    resize_mask,
)
from .median import compute_streaming_median, temporal_median

# Part of the cache key. Increment it when a cached background may change.
BACKGROUND_VERSION = 1
# A larger video is decoded twice for the streaming median, and not held in memory.
MAX_BYTES_IN_MEMORY = 512 * 2**20
# Limits of the random resized crop that simulates camera shake: its area fraction, and its change of aspect ratio.
MIN_CROP_AREA_RATIO = 0.08
MAX_CROP_ASPECT_RATIO = 4 / 3

# Largest panorama, in frame areas. A longer pan is split in time.
MAX_PANORAMA_AREA_RATIO = 4
# The median of fewer frames cannot separate the scene from an actor.
MIN_MEDIAN_FRAMES = 3

# Largest short sides at which `estimate_background` estimates the camera motion, and inpaints.
CAMERA_MOTION_SHORT_SIDE_PX = 180
INPAINTING_SHORT_SIDE_PX = 96
# Margin that is inpainted around the actor, as a fraction of the short side. It may hold a motionless part of it.
INPAINTING_MARGIN_RATIO = 0.04
# Radius of the neighborhood from which Telea's method fills a pixel.
INPAINTING_RADIUS_PX = 3
# Size of the texture that inpainting cannot reproduce, as a fraction of the short side.
TEXTURE_SIZE_RATIO = 0.06
# The error of an inpainted pixel, as a multiple of the mean amplitude of that texture.
INPAINTING_ERROR_FACTOR = 3
# The error that misalignment leaves for a moving camera, as a fraction of the gradient magnitude.
ALIGNMENT_ERROR_RATIO = 0.1


class FrameBackground(NamedTuple):
    """The median background in one frame's coordinates.

    Attributes:
        image: The background, with the frame's shape. Outside `valid_mask` it has the frame's own pixels.
        valid_mask: The pixels that enough frames show for a median, `[H, W]`.
    """

    image: np.ndarray
    valid_mask: np.ndarray


class BackgroundEstimate(NamedTuple):
    """The scene behind the actor in each of T frames.

    Attributes:
        images: T backgrounds, uint8 RGB `[H, W, 3]`.
        errors: T error bounds in levels, `[H, W]`.
        inpainted_image: The background with the union of the actor's masks inpainted, `[H, W, 3]`. It is None if the
            camera moves, or if that union is empty or covers the frame.
    """

    images: list[np.ndarray]
    errors: list[np.ndarray]
    inpainted_image: np.ndarray | None


def extract_background(path: StrPath) -> np.ndarray:
    """Compute the temporal median of all frames of a video. Memory use does not grow with its length.

    Returns:
        uint8 RGB `[H, W, 3]`.

    Example:
        >>> extract_background("clip.mp4").shape
        (48, 64, 3)
    """
    with ensure_file_unchanged(path):  # A long video is read twice.
        return _compute_video_median(path, VideoReader(path).iter_frames)


def load_background(video: StrPath | Sequence[StrPath], size: FrameSize = None, compressed: bool = False) -> np.ndarray:
    """Load the temporal median of a video through the disk cache, as uint8 RGB `[H, W, 3]`.

    Args:
        video: A video file, or the image files of a video's frames.
        size: The largest short side, or `(width, height)`. None keeps the video's size.
        compressed: Whether to store it as JPEG, which decodes several times faster than PNG. This suits frames that
            are JPEG too.

    Example:
        >>> load_background("clip.mp4", size=24).shape
        (24, 32, 3)
    """
    return _decode_background(_encode_median(video, size, compressed), compressed)


def load_jittered_background(path: StrPath, size: FrameSize = None, compressed: bool = False) -> np.ndarray:
    """Like `load_background`, but with a random resized crop of each frame, which simulates camera shake.

    Example:
        >>> load_jittered_background("clip.mp4").shape
        (48, 64, 3)
    """
    return _decode_background(_encode_jittered_median(path, size, compressed), compressed)


def load_background_frames(path: StrPath, count: int, size: tuple[int, int], compressed: bool) -> Sequence[np.ndarray]:
    """Load uniformly spaced frames of a clip without an actor. They are cached, since many pairs share such a clip.

    Args:
        size: `(width, height)`.
        compressed: Whether to use the JPEG frame cache in place of a lossless entry.

    Example:
        >>> np.shape(load_background_frames("clip.mp4", 4, (32, 24), compressed=False))
        (4, 24, 32, 3)
    """
    if compressed:
        return load_frames(path, sample_uniform_indices(count, VideoReader(path).metadata.frame_count), size).frames
    return np.split(decode_image(_encode_frame_strip(path, count, size)), count)


@disk_cached("median", BACKGROUND_VERSION)
def _encode_median(video: StrPath | Sequence[StrPath], size: FrameSize, compressed: bool) -> bytes:
    if isinstance(video, str | os.PathLike):
        median = extract_background(video)
    else:
        median = _compute_median(lambda: iter_images(map(Path, video)), len(video), read_image(video[0]).nbytes)
    return _encode_background(resize_frame(median, size), compressed)


@disk_cached("jittered median", BACKGROUND_VERSION)
def _encode_jittered_median(path: StrPath, size: FrameSize, compressed: bool) -> bytes:
    def iter_crops() -> Iterator[np.ndarray]:
        rng = np.random.default_rng(0)  # Both passes over a long video must draw the same crops.
        for frame in VideoReader(path).iter_frames():
            yield _apply_random_resized_crop(frame, rng)

    return _encode_background(resize_frame(_compute_video_median(path, iter_crops), size), compressed)


@disk_cached("background frames", BACKGROUND_VERSION)
def _encode_frame_strip(path: StrPath, count: int, size: tuple[int, int]) -> bytes:
    """Encode `count` uniformly spaced frames, stacked vertically, as one PNG."""
    frames = VideoReader(path).sample_frames(count, transform=lambda frame: resize_frame(frame, size))
    return encode_png(np.concatenate(frames))


def _encode_background(image: np.ndarray, compressed: bool) -> bytes:
    return encode_jpeg(image) if compressed else encode_png(image)


def _decode_background(content: bytes, compressed: bool) -> np.ndarray:
    return decode_jpeg(content) if compressed else decode_image(content)


def _compute_video_median(path: StrPath, iter_frames: Callable[[], Iterator[np.ndarray]]) -> np.ndarray:
    packets = read_packet_index(path)
    return _compute_median(iter_frames, packets.packet_count, frame_bytes=3 * packets.pixel_count)


def _compute_median(iter_frames: Callable[[], Iterator[np.ndarray]], max_count: int, frame_bytes: int) -> np.ndarray:
    if max_count * frame_bytes <= MAX_BYTES_IN_MEMORY:
        return temporal_median(stack_frames(iter_frames(), max_count))
    return compute_streaming_median(iter_frames, max_count)


def _apply_random_resized_crop(frame: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    height, width = frame.shape[:2]
    area_ratio = rng.uniform(MIN_CROP_AREA_RATIO, 1)
    aspect_factors = MAX_CROP_ASPECT_RATIO ** (rng.uniform(-1, 1) * np.array([1, -1]))  # for the height and the width
    side_ratios = np.sqrt(area_ratio * aspect_factors).clip(max=1)
    crop_height, crop_width = np.ceil(side_ratios * (height, width)).astype(int)
    top, left = rng.integers([height - crop_height, width - crop_width], endpoint=True)
    return resize_frame(frame[top : top + crop_height, left : left + crop_width], (width, height))


def iter_median_backgrounds(
    images: np.ndarray, poses: np.ndarray, overlay_mask: np.ndarray | None = None
) -> Iterator[FrameBackground]:
    """Yield the background of each image: the temporal median of a panorama, warped back to that image.

    Args:
        images: uint8 `[T, H, W, 3]` or `[T, H, W]`.
        poses: From `estimate_camera_motion`, `[T, 3, 3]`.
        overlay_mask: The pixels that move with the camera and are left out of the panorama, `[H, W]`.
    """
    shape = images.shape[1:3]
    if is_camera_fixed(poses):
        yield from [FrameBackground(temporal_median(images), np.ones(shape, bool))] * len(images)
        return
    if overlay_mask is None:
        overlay_mask = np.zeros(shape, bool)
    transforms, panorama_shape = _compute_panorama_transforms(poses, shape)
    if np.prod(panorama_shape) > MAX_PANORAMA_AREA_RATIO * np.prod(shape):
        middle = len(images) // 2
        yield from iter_median_backgrounds(images[:middle], poses[:middle], overlay_mask)
        yield from iter_median_backgrounds(images[middle:], poses[middle:], overlay_mask)
        return

    layers = []
    missing_counts = np.zeros(panorama_shape, np.int32)
    fills_with_white = np.zeros(panorama_shape, bool)
    for image, transform in zip(images, transforms, strict=True):
        is_missing = ~compute_coverage_mask(transform, shape, panorama_shape)
        is_missing |= _warp_mask(overlay_mask, transform, panorama_shape)
        missing_counts += is_missing
        layer = _warp_image(image, transform, panorama_shape)
        # Missing values alternate between black and white, which cancel out in the median.
        layer[is_missing] = 0
        layer[is_missing & fills_with_white] = 255
        fills_with_white ^= is_missing
        layers.append(layer)
    panorama = temporal_median(layers)
    is_undersampled = len(images) - missing_counts < MIN_MEDIAN_FRAMES
    for image, transform in zip(images, np.linalg.inv(transforms), strict=True):
        invalid_mask = _warp_mask(is_undersampled, transform, shape) | overlay_mask
        background = _warp_image(panorama, transform, shape)
        background[invalid_mask] = image[invalid_mask]
        yield FrameBackground(background, ~invalid_mask)


def _compute_panorama_transforms(poses: np.ndarray, shape: tuple[int, ...]) -> tuple[np.ndarray, tuple[int, ...]]:
    """Compute the transforms `[T, 3, 3]` onto a panorama at the middle frame's scale, and the panorama's shape."""
    height, width = shape
    transforms = np.linalg.inv(poses[len(poses) // 2]) @ poses
    corners = (transforms @ [[0, width, 0, width], [0, 0, height, height], [1, 1, 1, 1]])[:, :2]
    top_left, bottom_right = corners.min(axis=(0, 2)).round(), corners.max(axis=(0, 2)).round()
    transforms[:, :2, 2] -= top_left
    panorama_width, panorama_height = bottom_right - top_left
    return transforms, (int(panorama_height), int(panorama_width))


def _warp_image(image: np.ndarray, transform: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    return cv2.warpAffine(image, transform[:2], shape[::-1], borderMode=cv2.BORDER_REPLICATE)


def _warp_mask(mask: np.ndarray, transform: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Warp a mask, and include every pixel that it covers even partly."""
    return _warp_image(mask * np.uint8(255), transform, shape) > 0


def estimate_background(
    frames: np.ndarray, exclude_masks: np.ndarray, min_visible_fraction: float
) -> BackgroundEstimate:
    """Estimate the scene behind the actor, as each pixel's median over the frames in which it is not excluded.

    Args:
        frames: uint8 RGB `[T, H, W, 3]`.
        exclude_masks: The pixels that may show the actor, bool `[T, H, W]`. They are ignored if the camera moves.
        min_visible_fraction: A pixel that is visible in a smaller fraction of the frames is inpainted.
    """
    frame_count = len(frames)
    poses = _estimate_full_size_poses(frames)
    if not is_camera_fixed(poses):
        images = [background.image for background in iter_median_backgrounds(frames, poses)]
        errors = [ALIGNMENT_ERROR_RATIO * compute_gradient_magnitude(image) for image in images]
        return BackgroundEstimate(images, errors, None)

    image = temporal_median(frames)
    error = np.zeros(image.shape[:2], np.float32)
    path_mask = np.asarray(exclude_masks.any(axis=0))
    if path_mask.all() or not path_mask.any():
        return BackgroundEstimate([image] * frame_count, [error] * frame_count, None)

    image[path_mask] = _compute_masked_median(frames[:, path_mask], exclude_masks[:, path_mask])
    is_occluded = np.count_nonzero(~exclude_masks, axis=0) < min_visible_fraction * frame_count
    inpainted_image, inpainting_error = _inpaint_path(image, path_mask)
    image[is_occluded] = inpainted_image[is_occluded]
    error[is_occluded] = inpainting_error
    return BackgroundEstimate([image] * frame_count, [error] * frame_count, inpainted_image)


def _estimate_full_size_poses(frames: np.ndarray) -> np.ndarray:
    """Estimate the camera poses on shrunken frames, and scale them to the pixels of `frames`."""
    small_frames = np.stack([resize_frame(frame, CAMERA_MOTION_SHORT_SIDE_PX) for frame in frames])
    poses = estimate_camera_motion(small_frames)
    if not is_camera_fixed(poses):
        poses[:, :2, 2] *= frames.shape[1] / small_frames.shape[1]
    return poses


def _compute_masked_median(pixels: np.ndarray, is_excluded: np.ndarray) -> np.ndarray:
    """Reduce `pixels` `[T, N, 3]` to `[N, 3]` without `is_excluded` `[T, N]`. A pixel without values is white."""
    sorted_pixels = np.sort(np.where(is_excluded[..., None], np.uint8(255), pixels), axis=0)
    median_ranks = np.count_nonzero(~is_excluded, axis=0) // 2
    return sorted_pixels[median_ranks, np.arange(len(median_ranks))]


def _inpaint_path(image: np.ndarray, path_mask: np.ndarray) -> tuple[np.ndarray, float]:
    """Inpaint `path_mask` `[H, W]` in `image` by Telea's method. Return the result and its error bound in levels."""
    height, width = path_mask.shape
    short_side = min(height, width)
    hole_mask = dilate_mask(path_mask, 2 * INPAINTING_MARGIN_RATIO * short_side)
    if hole_mask.all():
        hole_mask = path_mask
    small_image = resize_frame(image, INPAINTING_SHORT_SIDE_PX)
    small_hole_mask = resize_mask(hole_mask, small_image.shape[:2]).view(np.uint8)
    inpainted_image = cv2.resize(
        cv2.inpaint(small_image, small_hole_mask, INPAINTING_RADIUS_PX, cv2.INPAINT_TELEA), (width, height)
    )

    texture_size = TEXTURE_SIZE_RATIO * short_side
    texture = compute_max_abs_channel(cv2.absdiff(image, cv2.blur(image, make_square_kernel(texture_size).shape)))
    border_mask = dilate_mask(hole_mask, texture_size) & ~hole_mask
    if border_mask.any():
        texture = texture[border_mask]
    return inpainted_image, INPAINTING_ERROR_FACTOR * float(texture.mean())


def erase_actor(frames: ImageSequence, masks: ImageSequence) -> list[np.ndarray]:
    """Make a synthetic background clip, by filling the actor in each frame with the frame's mean color.

    Args:
        frames: uint8 RGB `[T, H, W, 3]`.
        masks: The actor, bool `[T, H, W]`.

    Example:
        >>> frame = np.array([[[0, 0, 0], [100, 100, 100]]], np.uint8)
        >>> erase_actor([frame], [np.array([[False, True]])])[0].tolist()
        [[[0, 0, 0], [50, 50, 50]]]
    """
    mean_colors = np.rint([cv2.mean(frame)[:3] for frame in frames]).astype(np.uint8)
    return list(composite(frames, [~mask for mask in masks], mean_colors[:, None, None]))
