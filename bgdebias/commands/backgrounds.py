"""`bgdebias backgrounds`: the temporal median of each video, as an image."""

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from contextvars import copy_context
from pathlib import Path

from ..data.readers import SourceOptions, load_source
from ..data.readers.loading import log_skipped_clips
from ..errors import InputError, VideoError
from ..utils.files import StrPath, check_output_paths, remove_partial_files
from ..utils.output_guard import guard_outputs
from ..utils.parallel import run_and_collect_errors
from ..video import write_png
from ..video.images import list_frame_files
from ..vision.background import extract_background


@guard_outputs
def backgrounds(
    source: Path,
    out: Path,
    workers: int | None = None,
    overwrite: bool = False,
    resume: bool = False,
    *,
    format: str | None = None,
    columns: Mapping[str, str] | Sequence[tuple[str, str]] = (),
    root: StrPath | None = None,
) -> None:
    """Write the temporal median of each video in `source` as a PNG file, mirroring its directories below `out`.

    Args:
        resume: Skip the videos whose image exists.
        format, columns, root: As for `read_source`.

    Raises:
        VideoError: Some videos cannot be read. The images of all others have been written.

    Example:
        >>> backgrounds(Path("videos"), Path("medians"))
        medians has the backgrounds of 2 of 2 videos
    """
    if out.suffix.lower() == ".png":
        raise InputError(f"--out must name a directory, got {out}")
    loaded_source = load_source(SourceOptions(source, labelled=False, format=format, columns=columns, root=root))
    log_skipped_clips(loaded_source.skipped)
    table = loaded_source.table
    paths = [str(table.root_directory), *map(table.get_video_path, table.clips)]
    root_directory, *videos = dict.fromkeys(Path(os.path.abspath(path)) for path in paths)  # noqa: PTH100  (keeps links)
    if not all(video.is_relative_to(root_directory) for video in videos):
        root_directory = Path(os.path.commonpath([video.parent for video in videos]))
    image_paths = _make_image_paths(videos, root_directory, out)
    image_directories = {image.parent for image in image_paths.values()}
    existing_images = {video: image for video, image in image_paths.items() if image.exists()}
    if overwrite or resume:
        for directory in image_directories:
            remove_partial_files(directory)
    elif existing_images:
        first_image = next(iter(existing_images.values()))
        raise InputError(
            f"{first_image} exists already. Add --resume to write the rest, or --overwrite to replace them."
        )
    pending_videos = [video for video in videos if overwrite or video not in existing_images]

    # An output directory may itself be a frame directory, whose images must not be overwritten.
    output_directories = {directory.resolve() for directory in image_directories}
    frames = [frame for video in videos if video.resolve() in output_directories for frame in list_frame_files(video)]
    check_output_paths([image_paths[video] for video in pending_videos], overwrite, inputs=frames)
    context = copy_context()  # The worker threads need the output guard.

    def write_background(video: Path) -> None:
        context.copy().run(write_png, image_paths[video], extract_background(video))

    failures = run_and_collect_errors(write_background, pending_videos, "Medians", workers)
    print(f"{out} has the backgrounds of {len(videos) - len(failures):,} of {len(videos):,} videos")
    if failures:
        raise VideoError("These videos have no background:" + "".join(f"\n  {error}" for error in failures.values()))


def _make_image_paths(videos: list[Path], root_directory: Path, output_directory: Path) -> dict[Path, Path]:
    """Map `a/clip.avi` to `a/clip.png`, or to `a/clip.avi.png` if the name would collide with another video's."""
    # Some file systems ignore case.
    name_counts: Counter[str] = Counter()
    for video in videos:
        name_counts[str(video.with_suffix("")).casefold()] += 1
        name_counts[str(video).casefold()] += 1
    image_paths = {}
    for video in videos:
        is_unique = name_counts[str(video.with_suffix("")).casefold()] == 1
        name = video.stem if is_unique else video.name
        image_paths[video] = output_directory / video.relative_to(root_directory).with_name(f"{name}.png")
    return image_paths
