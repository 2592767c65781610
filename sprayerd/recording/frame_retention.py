"""Stores frames as JPEG files within a budget: earlier jobs' frames are evicted first, then the running job's.

The level of a camera's nth frame is the number of trailing zero bits in n, and each directory contains frames of one
level. Evicting a job's lowest level therefore halves its frame rate, and the remaining frames still span the job.
"""

import bisect
import re
import shutil
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from io import BytesIO
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from sprayerd.recording.paths import FRAME_NAME_PATTERN, FRAMES_SUFFIX, format_frame_name

JPEG_QUALITY = 90
BLOCK_BYTES = 4096  # file sizes are rounded up to whole disk blocks
# Frames are stored, and evicted, in directories of at most this size or this fraction of the budget.
MAX_BATCH_BYTES = 20_000_000
MAX_BATCH_FRACTION = 0.1
# Bounds the work per call, since processing the whole budget at once would block the recorder.
BATCHES_PER_CALL = 4
MAX_LEVEL = 24
# The level, which format 1 lacks, and the first frame's time in milliseconds.
_BATCH_NAME_PATTERN = re.compile(r"(?:level(\d\d)-)?\d{9,}")


@dataclass(order=True)
class _FrameBatch:
    """Sorts in eviction order."""

    is_running_job: bool
    job_name: str
    level: int
    directory: Path
    size_bytes: int = field(default=0, compare=False)

    def list_frames(self) -> list[Path]:
        """Files with other names are not sprayerd's, and are neither counted nor deleted."""
        return [path for path in self.directory.glob("*.jpg") if FRAME_NAME_PATTERN.fullmatch(path.name)]


class FrameStore:
    def __init__(self, directory: Path, budget_bytes: float, *, include_earlier_jobs: bool, job_id: str = "") -> None:
        """The directories of the job's earlier runs end in `job_id`, and are decimated together with this run's."""
        self.eviction_detail = ""  # for the operator; empty until a frame has been deleted
        self._directory, self._budget_bytes = directory, budget_bytes
        job_directories = directory.parent.glob(f"*{FRAMES_SUFFIX}") if include_earlier_jobs else [directory]
        job_names = {
            job_directory: ""
            if job_directory == directory or job_directory.stem.endswith(f"-{job_id}")
            else job_directory.name
            for job_directory in job_directories
        }
        self._batches = sorted(
            _FrameBatch(not name, name, int(match[1] or 0), path)
            for job_directory, name in job_names.items()
            for path in job_directory.glob("*/")
            if (match := _BATCH_NAME_PATTERN.fullmatch(path.name))
        )
        self._unmeasured_batches = list(self._batches)
        self._open_batches: dict[int, _FrameBatch] = {}  # by level
        self._frame_counts: Counter[int] = Counter()  # by camera
        self._used_bytes = self._min_level = 0

    def store_frame(self, camera_index: int, elapsed_s: float, image: NDArray[np.uint8]) -> None:
        index = self._frame_counts[camera_index] | 1 << MAX_LEVEL
        level = (index & -index).bit_length() - 1
        self._frame_counts[camera_index] += 1
        if level < self._min_level:
            return
        jpeg = BytesIO()
        rgb_image = Image.frombytes("RGB", (image.shape[1], image.shape[0]), image.tobytes(), "raw", "BGR")
        rgb_image.save(jpeg, "JPEG", quality=JPEG_QUALITY)
        size_bytes = _round_to_blocks(jpeg.tell())
        while self._used_bytes + size_bytes > self._budget_bytes:
            if not self._evict_batch() or level < self._min_level:
                return
        batch = self._open_batches.get(level)
        if batch is None or batch.size_bytes >= min(MAX_BATCH_BYTES, MAX_BATCH_FRACTION * self._budget_bytes):
            directory = self._directory / f"level{level:02d}-{max(0, round(1000 * elapsed_s)):09d}"
            batch = self._open_batches[level] = _FrameBatch(True, "", level, directory)
            bisect.insort(self._batches, batch)
        batch.directory.mkdir(parents=True, exist_ok=True)
        path = batch.directory / format_frame_name(camera_index, elapsed_s)
        try:
            path.write_bytes(jpeg.getbuffer())
        except OSError:
            path.unlink(missing_ok=True)
            raise
        batch.size_bytes += size_bytes
        self._used_bytes += size_bytes

    def evict_frames(self, min_free_bytes: float) -> int:
        """Measure and evict up to `BATCHES_PER_CALL` batches each; call periodically. Return the disk's free bytes."""
        for _ in range(min(BATCHES_PER_CALL, len(self._unmeasured_batches))):
            batch = self._unmeasured_batches.pop()
            with suppress(OSError):
                batch.size_bytes = sum(_round_to_blocks(path.stat().st_size) for path in batch.list_frames())
            self._used_bytes += batch.size_bytes
        for _ in range(BATCHES_PER_CALL):
            free_bytes = shutil.disk_usage(self._directory.parent).free
            available_bytes = min(free_bytes - min_free_bytes, self._budget_bytes - self._used_bytes)
            if available_bytes >= 0 or not self._evict_batch():
                break
        if available_bytes > 2 * self._used_bytes and not self._unmeasured_batches:  # disk space has been freed
            self._min_level = 0
        return free_bytes

    def _evict_batch(self) -> bool:
        """Delete the first batch in eviction order; return False if there are no batches."""
        if not self._batches:
            return False
        batch = self._batches.pop(0)
        self._used_bytes -= batch.size_bytes
        if self._unmeasured_batches and self._unmeasured_batches[0] is batch:
            del self._unmeasured_batches[0]
        if self._open_batches.get(batch.level) is batch:
            del self._open_batches[batch.level]
        if batch.is_running_job:
            self._min_level = min(max(self._min_level, batch.level + 1), MAX_LEVEL)
            self.eviction_detail = f"this job keeps 1 frame in {2**self._min_level}" if self._batches else "all frames"
        else:
            self.eviction_detail = f"from the earlier job {batch.directory.parent.stem}"
        with suppress(OSError):
            for path in batch.list_frames():
                path.unlink(missing_ok=True)
            batch.directory.rmdir()
            batch.directory.parent.rmdir()  # if that was the job's last batch
        return True


def _round_to_blocks(size_bytes: int) -> int:
    return -(-size_bytes // BLOCK_BYTES) * BLOCK_BYTES
