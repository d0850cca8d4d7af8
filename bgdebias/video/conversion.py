"""Conversion of decoded frames to RGB: scaling, pixel aspect ratio, rotation and HDR tone mapping.

The HLG and PQ transfer functions are those of ITU-R BT.2100.
"""

import functools
from collections.abc import Callable

import av
import cv2
import numpy as np
from av.sidedata.sidedata import SideDataContainer, Type
from av.video.reformatter import VideoReformatter
from av.video.stream import VideoStream

from .container import get_pixel_aspect_ratio

# Pixel formats whose first plane is 8-bit luma.
LUMA_PLANE_FORMATS = ("yuv420p", "yuvj420p", "yuv422p", "yuvj422p", "yuv444p", "yuvj444p", "nv12", "gray")

# FFmpeg's codes for the two HDR transfer functions.
PQ, HLG = 16, 18
# FFmpeg's code for the color primaries of an SDR display.
BT709 = 1
# HDR reference white, from ITU-R BT.2408.
WHITE_NITS = 203
# Nominal peak luminance of an HDR display.
PEAK_NITS = 1000
# The tone curve is linear up to this fraction of reference white, and compresses brighter values into the remainder.
TONE_CURVE_KNEE = 0.6
DISPLAY_GAMMA = 2.4
# The HLG system gamma of 1.2, minus 1.
HLG_ADDED_GAMMA = 0.2
# Constants of the two transfer functions, named as in BT.2100.
HLG_A, HLG_B, HLG_C = 0.17883277, 0.28466892, 0.55991073
PQ_M1, PQ_M2 = 0.1593017578125, 78.84375
PQ_C1, PQ_C2, PQ_C3 = 0.8359375, 18.8515625, 18.6875
PQ_PEAK_NITS = 10000
BT2020_LUMINANCE = np.array([[0.2627, 0.6780, 0.0593]])
BT2020_TO_BT709 = np.array([[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]])


class FrameConverter:
    """Converts the frames of one video to uint8 RGB `[H, W, 3]`. The first frame determines size and orientation.

    Args:
        short_side: Downscale larger frames to this short side, in pixels.
        transform: Applied to each converted frame.
    """

    def __init__(
        self, short_side: int | None = None, transform: Callable[[np.ndarray], np.ndarray] | None = None
    ) -> None:
        self.short_side = short_side
        self.transform = transform or np.asarray
        self.reformatter = VideoReformatter()  # Shared by all frames: creating one costs more than a conversion.
        self.size: tuple[int, int] | None = None  # The output's (width, height) before rotation.
        self.display_matrix: np.ndarray = np.eye(2)

    def __call__(self, frame: av.VideoFrame, stream: VideoStream) -> np.ndarray:
        self.init_geometry(frame, stream)
        return self.convert_frame(frame)

    def init_geometry(self, frame: av.VideoFrame, stream: VideoStream) -> None:
        """Call `set_geometry` with `frame`, unless the geometry is already set."""
        if self.size is None:
            self.set_geometry(frame, get_pixel_aspect_ratio(stream))

    def set_geometry(self, first_frame: av.VideoFrame, pixel_aspect_ratio: float) -> None:
        """Set the output size and orientation from a video's first frame. An anamorphic frame keeps its height."""
        self.size = self._compute_output_size(round(first_frame.width * pixel_aspect_ratio), first_frame.height)
        # `first_frame.side_data` would create a reference cycle, which retains the decoder's memory until collected.
        if side_data := SideDataContainer(first_frame).get(Type.DISPLAYMATRIX):  # type: ignore[call-arg]
            self.display_matrix = np.frombuffer(bytes(side_data), np.int32).reshape(3, 3)[:2, :2]

    def convert_frame(self, frame: av.VideoFrame) -> np.ndarray:
        """Convert a decoded frame. The geometry must be set."""
        assert self.size is not None
        width, height = self.size
        if frame.color_trc in (PQ, HLG):
            # Convert to planar RGB, because the FFmpeg of PyAV 17.0 corrupts packed 16-bit RGB.
            signal = self.reformatter.reformat(frame, width, height, "gbrp16le", threads=1).to_ndarray()
            image = apply_tone_mapping(signal, frame.color_trc, frame.color_primaries)
        else:
            image = self.reformatter.reformat(frame, width, height, "rgb24", threads=1).to_ndarray()
        return self.transform(rotate_upright(image, self.display_matrix))

    def convert_image(self, image: np.ndarray) -> np.ndarray:
        """Scale and transform an RGB frame that was read from an image file."""
        height, width = image.shape[:2]
        return self.transform(cv2.resize(image, self._compute_output_size(width, height), interpolation=cv2.INTER_AREA))

    def extract_luma(self, frame: av.VideoFrame) -> np.ndarray:
        """Return the luma plane, uint8 `[H, W]`, without scaling or rotation. Common pixel formats need no copy."""
        if frame.format.name not in LUMA_PLANE_FORMATS or frame.planes[0].line_size < 0:
            frame = self.reformatter.reformat(frame, format="gray", threads=1)
        return np.frombuffer(memoryview(frame.planes[0]), np.uint8).reshape(frame.height, -1)[:, : frame.width]

    def _compute_output_size(self, width: int, height: int) -> tuple[int, int]:
        scale = min(1, self.short_side / min(width, height)) if self.short_side else 1
        return round(scale * width), round(scale * height)


def rotate_upright(image: np.ndarray, display_matrix: np.ndarray) -> np.ndarray:
    """Rotate and mirror an image from its stored orientation to its display orientation.

    Args:
        image: `[H, W, ...]`.
        display_matrix: `[2, 2]`. Its rows are the screen displacements (right, down) of a stored step in x and in y.

    Returns:
        A view of `image`.
    """
    (x_to_right, x_to_down), (y_to_right, y_to_down) = display_matrix
    if abs(x_to_down) > abs(x_to_right):  # A rotation by 90 or 270 degrees.
        image = image.swapaxes(0, 1)
        right, down = y_to_right, x_to_down
    else:
        right, down = x_to_right, y_to_down
    if down < 0:
        image = image[::-1]
    if right < 0:
        image = image[:, ::-1]
    return image


def apply_tone_mapping(signal: np.ndarray, transfer: int, primaries: int) -> np.ndarray:
    """Tone-map an HDR frame to SDR. The curve is the same for all frames, so a static scene stays static.

    Args:
        signal: Nonlinear RGB, uint16 `[H, W, 3]`.
        transfer: `PQ` or `HLG`.
        primaries: FFmpeg's code for the color primaries. Any other than `BT709` is treated as BT.2020.

    Returns:
        uint8 RGB `[H, W, 3]`.

    Example:
        >>> apply_tone_mapping(np.zeros((1, 1, 3), np.uint16), PQ, BT709).tolist()
        [[[0, 0, 0]]]
    """
    linear = _make_linearization_table(transfer)[signal]  # 1 is `PEAK_NITS`.
    if transfer == HLG:  # HLG encodes scene light, to which a display applies the system gamma.
        linear *= cv2.transform(linear, BT2020_LUMINANCE)[..., None] ** HLG_ADDED_GAMMA
    gamut_matrix = np.eye(3) if primaries == BT709 else BT2020_TO_BT709
    linear = cv2.transform(linear, gamut_matrix * PEAK_NITS / WHITE_NITS).clip(min=0)  # 1 is reference white.

    # Scale all three channels by the same factor, which preserves the hue.
    max_channel = functools.reduce(np.maximum, cv2.split(linear)).clip(min=TONE_CURVE_KNEE)
    excess = max_channel - TONE_CURVE_KNEE
    compressed = TONE_CURVE_KNEE + (1 - TONE_CURVE_KNEE) * excess / (excess + 1 - TONE_CURVE_KNEE)
    linear *= (compressed / max_channel)[..., None]
    return np.rint(255 * linear ** (1 / DISPLAY_GAMMA)).astype(np.uint8)


@functools.cache
def _make_linearization_table(transfer: int) -> np.ndarray:
    """Compute the linear light of each 16-bit code value, float32 `[65536]`."""
    signal = np.linspace(0, 1, 2**16)
    if transfer == HLG:
        upper_segment = (np.exp((signal - HLG_C) / HLG_A) + HLG_B) / 12
        return np.where(signal <= 0.5, signal**2 / 3, upper_segment).astype(np.float32)
    root = signal ** (1 / PQ_M2)
    nits = PQ_PEAK_NITS * ((root - PQ_C1).clip(min=0) / (PQ_C2 - PQ_C3 * root)) ** (1 / PQ_M1)
    return (nits / PEAK_NITS).astype(np.float32)
