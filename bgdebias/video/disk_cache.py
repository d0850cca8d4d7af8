"""A size-limited disk cache for values computed from video files, and the `@disk_cached` decorator.

Any number of processes can share the cache. When it is full, it rejects new entries, and evicts only those that have
been idle for hours. Training reads its videos cyclically, so LRU eviction would drop each entry just before its next
use. diskcache and `joblib.Memory` are not used because neither keeps disk space free, and diskcache relies on SQLite,
which is unsafe on NFS.

The total size is kept in a small file, the ledger, because listing all entries for each write would be slow.
"""

import contextlib
import functools
import hashlib
import inspect
import io
import json
import math
import os
import shutil
import time
import warnings
import zlib
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, Generic, NamedTuple, ParamSpec, TypeVar

import numpy as np
import platformdirs
from filelock import FileLock

from ..errors import InputError
from ..utils.files import StrPath, atomic_write
from .fingerprint import get_file_state
from .timestamps import get_frame_rate

# Part of every key. Increment it when a change can alter the pixels, frames or times of any video.
DECODING_VERSION = 2
# UCF-101 has about 45 GB of JPEG frames, and frames may fill three quarters of the cache.
DEFAULT_CAPACITY_GB = 80
# Disk space that is left free for checkpoints. A tenth of the disk is used instead if that is less.
MIN_FREE_DISK_BYTES = 10e9
# An entry that has not been read for this long can be evicted.
MIN_IDLE_SECONDS = 6 * 3600
# Minimum time between two eviction passes over a full cache, and between two updates of an entry's last use.
RECOUNT_INTERVAL_SECONDS = 600
# The timeout is short, so that a job that was suspended while holding the lock does not block the others.
LOCK_TIMEOUT_SECONDS = 1
DISK_BLOCK_BYTES = 4096
CHECKSUM_BYTES = 4

Parameters = ParamSpec("Parameters")
Value = TypeVar("Value")

_cached_functions: list["DiskCachedFunction[..., Any]"] = []


@dataclass(frozen=True)
class Codec(Generic[Value]):
    """The serialization of a cached value. `encode` must not return empty bytes, which read as a miss."""

    encode: Callable[[Value], bytes]
    decode: Callable[[bytes], Value]


def _encode_array(array: np.ndarray) -> bytes:
    buffer = io.BytesIO()
    np.save(buffer, array, allow_pickle=False)
    return buffer.getvalue()


def _encode_mask(mask: np.ndarray) -> bytes:
    return json.dumps(mask.shape).encode() + b"\n" + zlib.compress(np.packbits(mask).tobytes())


def _decode_mask(content: bytes) -> np.ndarray:
    header, _, compressed = content.partition(b"\n")
    shape, bits = json.loads(header), np.frombuffer(zlib.decompress(compressed), np.uint8)
    return np.unpackbits(bits, count=math.prod(shape)).reshape(shape).view(bool)


BYTES_CODEC: Codec[Any] = Codec(bytes, bytes)
# For built-in types. Tuples are decoded as lists.
JSON_CODEC: Codec[Any] = Codec(lambda value: json.dumps(value).encode(), json.loads)
# For numeric arrays.
ARRAY_CODEC: Codec[np.ndarray] = Codec(_encode_array, lambda content: np.load(io.BytesIO(content)))
# For bool arrays, which are bit-packed and compressed.
MASK_CODEC: Codec[np.ndarray] = Codec(_encode_mask, _decode_mask)


def disk_cached(
    name: str,
    version: int,
    codec: Codec[Any] = BYTES_CODEC,
    *,
    file_parameters: Sequence[str] = (),
    ignore: Collection[str] = (),
) -> Callable[[Callable[Parameters, Value]], "DiskCachedFunction[Parameters, Value]"]:
    """Cache the results of a function of video files on disk.

    The key consists of `name`, `version`, the state of each file, and the `repr` of the other arguments. A miss also
    returns the value decoded from its serialized form, so hits and misses give identical results.

    Args:
        name: Identifies the computation. It must be unique in the package.
        version: Increment it when a change can alter the function's results.
        codec: Serializes the results. By default the function must return bytes.
        file_parameters: The parameters that take a path, a sequence of paths, or None. Defaults to the first one.
        ignore: Parameters that are excluded from the key, because the others determine them.

    Example::

        @disk_cached("mean intensity", version=1, codec=JSON_CODEC)
        def compute_mean_intensity(path, sample_count):
            return float(VideoReader(path).sample_frames(sample_count).mean())
    """
    return lambda function: DiskCachedFunction(function, name, version, codec, file_parameters, ignore)


def get_cache_versions() -> tuple[tuple[str, int], ...]:
    """Return the name and version of the decoder and of every `disk_cached` function in bgdebias, in a fixed order.

    A result that is stored elsewhere, such as in a journal, includes them in its key. `import bgdebias` imports all of
    these functions, so the list is the same in every process.
    """
    functions = (function for function in _cached_functions if function.__wrapped__.__module__.startswith("bgdebias."))
    return ("decoding", DECODING_VERSION), *sorted((function.name, function.version) for function in functions)


class DiskCachedFunction(Generic[Parameters, Value]):
    """A function decorated with `disk_cached`, which documents the arguments. `__wrapped__` is the uncached one."""

    def __init__(
        self,
        function: Callable[Parameters, Value],
        name: str,
        version: int,
        codec: Codec[Value],
        file_parameters: Sequence[str],
        ignore: Collection[str],
    ) -> None:
        functools.update_wrapper(self, function)
        self.__wrapped__ = function
        self.name = name
        self.version = version
        self.codec = codec
        self.signature = inspect.signature(function)
        parameters = list(self.signature.parameters)
        self.file_parameters = file_parameters or parameters[:1]
        _cached_functions.append(self)
        self.key_parameters = [
            parameter for parameter in parameters if parameter not in (*self.file_parameters, *ignore)
        ]

    def __call__(self, *args: Parameters.args, **kwargs: Parameters.kwargs) -> Value:
        bound = self.signature.bind(*args, **kwargs)
        bound.apply_defaults()
        entry = self._get_entry(bound.arguments)
        return self.codec.decode(entry.get_or_compute(lambda: self.codec.encode(self.__wrapped__(*args, **kwargs))))

    def _get_entry(self, arguments: dict[str, Any]) -> "CacheEntry":
        files: list[StrPath] = []
        for parameter in self.file_parameters:
            if paths := arguments[parameter]:
                files += [paths] if isinstance(paths, str | os.PathLike) else paths
        settings = {parameter: arguments[parameter] for parameter in self.key_parameters}
        for parameter, value in settings.items():
            if isinstance(value, np.ndarray):
                raise TypeError(f"{parameter} cannot be part of a cache key, because NumPy abbreviates an array's repr")
        return CacheEntry(files, f"{self.name} {self.version} {settings}")


class CacheEntry:
    """One file in the cache. Use `disk_cached` instead, unless the entry is read partially or written later.

    Args:
        files: The files that the content is computed from. A change to any of them invalidates the entry.
        settings: Everything else that the content depends on, including the version of the algorithm.
        max_fraction: The entry is rejected once this fraction of the capacity is used. Large entries thus leave space
            for those that save more time per byte.

    Example:
        >>> entry = CacheEntry(["clip.mp4"], "example 1")
        >>> entry.get_or_compute(lambda: b"computed once")
        b'computed once'
        >>> entry.get_or_compute(lambda: b"never computed")
        b'computed once'
    """

    def __init__(self, files: Sequence[StrPath], settings: str, max_fraction: float = 1) -> None:
        file_states = [(str(file), *state) for file, *state in map(get_file_state, files)]
        if frame_rate := get_frame_rate():
            settings += f" at {frame_rate} frames a second"
        key = hashlib.sha256(repr((DECODING_VERSION, settings, file_states)).encode()).hexdigest()
        self.root = get_cache_directory() / "entries"
        self.max_fraction = max_fraction
        self.path = self.root / key[:2] / f"{key[2:34]}.entry"

    def get_or_compute(self, compute: Callable[[], bytes]) -> bytes:
        """Return the stored content. On a miss, call `compute` and store its result."""
        content = self.read()
        if content is None:
            content = compute()
            self.store(content)
        return content

    def read(self) -> bytes | None:
        """Return the content that `store` wrote, or None if it is missing or fails its checksum."""
        with contextlib.suppress(OSError), self.open() as file:
            checksum = file.read(CHECKSUM_BYTES)
            content = file.read()
            if content and checksum == _compute_checksum(content):
                return content
        return None

    def store(self, content: bytes) -> None:
        """Write `content` with a checksum, for `read`."""
        self.write(_compute_checksum(content) + content)

    @contextlib.contextmanager
    def open(self) -> Iterator[BinaryIO]:
        """Open the raw file, or raise `OSError` on a miss.

        Entries are written without `fsync`, so a power failure can corrupt one. The caller must verify what it reads.
        """
        with self.path.open("rb") as file:
            if time.time() - os.fstat(file.fileno()).st_mtime > RECOUNT_INTERVAL_SECONDS:
                with contextlib.suppress(OSError):
                    os.utime(self.path)  # The modification time records the last use, for `evict_entries`.
            yield file

    def write(self, content: bytes) -> None:
        """Write the raw file if there is space. A failure to write is only a warning."""
        with self._warn_on_failure():
            added_bytes = compute_disk_usage(len(content))
            if self.path.exists():
                added_bytes -= compute_disk_usage(self.path.stat().st_size)
            if self._request_space(required_bytes=added_bytes, reserved_bytes=added_bytes):
                with atomic_write(self.path, durable=False) as file:
                    file.write(content)

    def has_space(self, size: float) -> bool:
        """Return whether `size` more bytes would fit now, without reserving them."""
        with self._warn_on_failure():
            return self._request_space(required_bytes=size, reserved_bytes=0)
        return False

    def _request_space(self, required_bytes: float, reserved_bytes: int) -> bool:
        """Return whether `required_bytes` more fit. If so, add `reserved_bytes` to the ledger."""
        capacity = get_cache_capacity()
        if required_bytes > self.max_fraction * capacity:
            return False
        if not self._is_known_full(required_bytes, capacity) and self._reserve_space(
            required_bytes, reserved_bytes, capacity
        ):
            return True
        warnings.warn(
            f"The cache in {self.root.parent} or its disk is full, so some videos are decoded in every epoch. "
            "Results are not affected. BGDEBIAS_CACHE_GB sets the capacity.",
            stacklevel=1,
        )
        return False

    def _is_known_full(self, required_bytes: float, capacity: float) -> bool:
        """Check the ledger without locking or writing, since every worker queries a full cache on every miss."""
        ledger = read_ledger(self.root)
        is_recent = time.time() - ledger.counted_at <= RECOUNT_INTERVAL_SECONDS
        return is_recent and self._compute_shortfall(ledger, required_bytes, capacity) > 0

    def _reserve_space(self, required_bytes: float, reserved_bytes: int, capacity: float) -> bool:
        """Under the lock, evict entries if that is due, and add `reserved_bytes` if `required_bytes` fit."""
        self.root.mkdir(parents=True, exist_ok=True)
        with FileLock(self.root / "lock", timeout=LOCK_TIMEOUT_SECONDS):
            ledger = read_ledger(self.root)
            shortfall = self._compute_shortfall(ledger, required_bytes, capacity)
            if not ledger.counted_at:
                ledger = evict_entries(self.root, target_bytes=capacity, capacity=capacity)
            elif shortfall > 0 and time.time() - ledger.counted_at > RECOUNT_INTERVAL_SECONDS:
                # Halving frees space for many entries, so that the next one does not need another eviction pass.
                target_bytes = min(capacity, ledger.used_bytes - shortfall) / 2
                ledger = evict_entries(self.root, target_bytes, capacity)
            fits = self._compute_shortfall(ledger, required_bytes, capacity) <= 0
            if fits:
                ledger = Ledger(ledger.used_bytes + reserved_bytes, ledger.counted_at)
            write_ledger(self.root, ledger)
        return fits

    def _compute_shortfall(self, ledger: "Ledger", required_bytes: float, capacity: float) -> float:
        """Compute how many bytes must be freed before `required_bytes` fit, both in the capacity and on the disk."""
        disk = shutil.disk_usage(self.root)
        capacity_shortfall = ledger.used_bytes - (self.max_fraction * capacity - required_bytes)
        disk_shortfall = min(MIN_FREE_DISK_BYTES, disk.total / 10) + required_bytes - disk.free
        return max(capacity_shortfall, disk_shortfall)

    @contextlib.contextmanager
    def _warn_on_failure(self) -> Iterator[None]:
        try:
            yield
        except (OSError, NotImplementedError) as error:  # A file system without locks raises NotImplementedError.
            error_message = getattr(error, "strerror", None) or error
            warnings.warn(f"Videos are not cached in {self.root.parent}: {error_message}", stacklevel=1)


def get_cache_directory() -> Path:
    """Return the directory in BGDEBIAS_CACHE, or else the platform's cache directory for this user.

    Example:
        >>> CacheEntry(["clip.mp4"], "example 1").path.is_relative_to(get_cache_directory())
        True
    """
    return Path(os.environ.get("BGDEBIAS_CACHE") or platformdirs.user_cache_path("bgdebias")).expanduser()


def get_cache_capacity() -> float:
    """Return the capacity in bytes, from BGDEBIAS_CACHE_GB. Raise `InputError` unless it is finite and nonnegative."""
    text = os.environ.get("BGDEBIAS_CACHE_GB") or DEFAULT_CAPACITY_GB
    with contextlib.suppress(ValueError):
        if 0 <= float(text) < math.inf:
            return float(text) * 1e9
    raise InputError(f"BGDEBIAS_CACHE_GB must be a number of gigabytes, got {text!r}")


def _compute_checksum(content: bytes) -> bytes:
    return zlib.crc32(content).to_bytes(CHECKSUM_BYTES, "little")


class Ledger(NamedTuple):
    """The running total of the cache's size. Writers must hold the cache's lock.

    Attributes:
        used_bytes: The disk usage of all entries.
        counted_at: The Unix time at which the entries were last listed, or 0 if never.
    """

    used_bytes: int
    counted_at: float


class _EntryFile(NamedTuple):
    last_used: float
    size: int
    path: Path


def read_ledger(root: Path) -> Ledger:
    """Read the ledger of the entries in `root`. A missing or corrupt ledger reads as never counted.

    Example:
        >>> write_ledger(Path(), Ledger(used_bytes=4096, counted_at=1000))
        >>> read_ledger(Path())
        Ledger(used_bytes=4096, counted_at=1000.0)
    """
    try:
        used_bytes, counted_at = (root / "ledger").read_text().split()
        return Ledger(int(used_bytes), float(counted_at))
    except (FileNotFoundError, ValueError):
        return Ledger(used_bytes=0, counted_at=0)


def write_ledger(root: Path, ledger: Ledger) -> None:
    """Overwrite the ledger in place, at a fixed width, because truncating a file makes ext4 flush it to disk."""
    with os.fdopen(os.open(root / "ledger", os.O_WRONLY | os.O_CREAT, 0o666), "w") as file:
        file.write(f"{ledger.used_bytes:20} {ledger.counted_at:20.0f}")


def evict_entries(root: Path, target_bytes: float, capacity: float) -> Ledger:
    """Delete entries, least recently used first: idle ones down to `target_bytes`, and any down to `capacity`.

    Returns:
        The ledger of the remaining entries.
    """
    files = _list_entry_files(root)
    used_bytes = sum(file.size for file in files)
    for file in sorted(files):
        is_idle = time.time() - file.last_used > MIN_IDLE_SECONDS
        if used_bytes > capacity or (used_bytes > target_bytes and is_idle):
            file.path.unlink(missing_ok=True)
            used_bytes -= file.size
    return Ledger(used_bytes, counted_at=time.time())


def compute_disk_usage(size: int) -> int:
    """Round a file size in bytes up to whole disk blocks.

    Example:
        >>> compute_disk_usage(10)
        4096
    """
    return math.ceil(size / DISK_BLOCK_BYTES) * DISK_BLOCK_BYTES


def _list_entry_files(root: Path) -> list[_EntryFile]:
    """List the entries, including partial files left by killed processes."""
    files = []
    for pattern in ("??/*.entry", "??/.*.partial"):
        for path in root.glob(pattern):
            with contextlib.suppress(FileNotFoundError):
                stat = path.stat()
                files.append(_EntryFile(stat.st_mtime, compute_disk_usage(stat.st_size), path))
    return files
