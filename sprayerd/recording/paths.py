"""The files of one job: JOB.mcap, JOB.part2.mcap and any further parts, and the directory JOB.frames."""

import glob
import re
from collections.abc import Iterator
from itertools import count
from pathlib import Path

from sprayerd.files import get_state_directory

FRAMES_SUFFIX = ".frames"
FRAME_NAME_PATTERN = re.compile(r"[-\d]\d{8,}-camera\d+\.jpg")  # a frame may be exposed before the start
# The MCAP attachment that contains a file's first bytes, up to the end of its job description.
HEADER_COPY_NAME, HEADER_COPY_MEDIA_TYPE = "sprayerd.header", "application/zstd"
_PART_STEM_PATTERN = re.compile(r"(.+)\.part([1-9]\d{0,8})", re.DOTALL)


def get_jobs_directory() -> Path:
    return get_state_directory() / "jobs"


def get_frames_directory(path: Path) -> Path:
    return path.with_suffix(FRAMES_SUFFIX)


def format_frame_name(camera_index: int, elapsed_s: float) -> str:
    return f"{round(1000 * elapsed_s):09d}-camera{camera_index + 1}.jpg"


def get_part_path(first_path: Path, number: int) -> Path:
    return first_path if number == 1 else first_path.with_suffix(f".part{number}{first_path.suffix}")


def parse_part_path(path: Path) -> tuple[Path, int]:
    """Return the path of the first part, and this part's number, as parsed from the file name."""
    match = _PART_STEM_PATTERN.fullmatch(path.stem)
    return (path.with_stem(match[1]), int(match[2])) if match else (path, 1)


def iter_part_paths(path: Path) -> Iterator[Path]:
    return (get_part_path(path, number) for number in count(1))


def list_parts(first_path: Path) -> dict[int, Path]:
    """Return the existing files that are named as parts of `first_path`, by number. Any number may be missing."""
    candidates = first_path.parent.glob(f"{glob.escape(first_path.stem)}.part*")
    parts = {
        number: path
        for path in candidates
        for parsed_path, number in [parse_part_path(path)]
        if parsed_path == first_path
    }
    return {number: path for number, path in sorted((parts | {1: first_path}).items()) if path.is_file()}


def rotate_recording(path: Path) -> None:
    """Rename the recording at `path` to the first unused JOB.N.mcap, so that it is never overwritten."""
    candidates = (path.with_suffix(f".{number}{path.suffix}") for number in count(1))
    rotated_path = next(
        candidate
        for candidate in candidates
        if not (candidate.exists() or list_parts(candidate) or get_frames_directory(candidate).exists())
    )
    for number, part_path in list_parts(path).items():
        part_path.rename(get_part_path(rotated_path, number))
    if get_frames_directory(path).is_dir():
        get_frames_directory(path).rename(get_frames_directory(rotated_path))
