"""An output may replace only an earlier output of the same kind, which is recognized by its content."""

import re
import struct
import zipfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from sprayerd.errors import SprayerError
from sprayerd.files import write_atomically

if TYPE_CHECKING:
    from sprayerd.config.root import Config

HEAD_BYTES = 4096
ISOXML_COMMENT = b"sprayerd export"
_VIDEO_TAG = b"sprayerd --video-out"
_PULSES_PATTERN = re.compile(rb"nozzle,on_s,off_s\n")
# The second alternative in each of these two matches what release 0.1 wrote, which has no generator tag.
_REPORT_PATTERN = re.compile(
    rb'<!doctype html>\n.*(<meta name="generator" content="sprayerd|\n  \.caution \{ background: #fff4d6; border-left)',
    re.DOTALL,
)
_GEOJSON_PATTERN = re.compile(
    rb'\{"type":"FeatureCollection","name":("\w+","generator":"sprayerd"|"(applied|missed|density)"),"features":\[\n'
)
_CSV_PATTERN = re.compile(rb"latitude,longitude,[\w,]*(along_m,right_m|weed_pct,samples),([\w,]*,)?field,[\w,]*\n")


def is_pulse_file(path: Path) -> bool:
    return bool(_PULSES_PATTERN.match(_read_head(path)))


def is_report(path: Path) -> bool:
    return bool(_REPORT_PATTERN.match(_read_head(path)))


def is_map(path: Path) -> bool:
    head = _read_head(path)
    if _GEOJSON_PATTERN.match(head) or _CSV_PATTERN.match(head):
        return True
    with suppress(zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        if archive.comment == ISOXML_COMMENT:
            return True
        names = archive.namelist()
        if [Path(name).suffix for name in names] == [".shp", ".shx", ".dbf", ".prj", ".cpg"]:
            with suppress(RuntimeError), archive.open(names[2]) as table:  # RuntimeError: encrypted
                head = table.read(HEAD_BYTES)
                columns = {head[offset : offset + 11].rstrip(b"\0") for offset in range(32, len(head), 32)}
                return columns >= {b"field", b"along_m", b"right_m"} or columns >= {b"field", b"weed_pct", b"samples"}
    return False


def is_replay_video(path: Path) -> bool:
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - len(_VIDEO_TAG)))
        return file.read() == _VIDEO_TAG


def check_output(option: str, path: Path, is_earlier_output: Callable[[Path], bool], *, stream: bool = False) -> None:
    """Raise SprayerError if writing `path` would overwrite an unrelated file. A `stream` may be a pipe or device."""
    if path.is_dir() or not path.parent.is_dir():
        raise SprayerError(f"cannot write {path}; the path must be a file in an existing directory")
    if path.exists() and not (not path.stat().st_size or is_earlier_output(path) if path.is_file() else stream):
        raise SprayerError(
            f"{option} {path}: the file exists and is not an earlier output of this kind; "
            "write to another file, or delete it first"
        )


def list_input_paths(config: Config) -> list[Path]:
    paths = [config.path, config.directory / config.detector.model, *(Path(camera.source) for camera in config.camera)]
    return paths + [path for speed in config.speed if (path := getattr(speed, "path", None))]


def check_run_outputs(
    pulses_path: Path | None,
    record_path: Path | None,
    video_path: Path | None,
    input_paths: Iterable[Path],
    input_description: str = "an input of this run",
) -> None:
    """`record_path` needs no content check, since the recorder renames an existing file."""
    paths = [path.resolve() for path in (pulses_path, record_path, video_path) if path]
    for input_path in input_paths:
        if input_path.resolve() in paths:
            raise SprayerError(f"{input_path} is {input_description}; write to another file")
    if len(set(paths)) < len(paths):
        raise SprayerError("--pulses, --record and --video-out must name different files")
    if pulses_path:
        check_output("--pulses", pulses_path, is_pulse_file, stream=True)
    if video_path:
        check_output("--video-out", video_path, is_replay_video)


@contextmanager
def write_video_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path with the suffix of `path`. On success, tag that video and move it to `path`."""
    with write_atomically(path) as temporary_path:
        video_path = temporary_path.with_suffix(path.suffix)  # the encoder selects its container by the suffix
        try:
            yield video_path
            # OpenCV writes no metadata, so the tag is in a padding element, which players skip.
            size_bytes = len(_VIDEO_TAG)
            is_riff = path.suffix.lower() == ".avi"
            padding = (
                struct.pack("<4sI", b"JUNK", size_bytes) if is_riff else struct.pack(">I4s", 8 + size_bytes, b"free")
            )
            with video_path.open("ab") as file:
                file.write(padding + _VIDEO_TAG)
            video_path.replace(temporary_path)
        finally:
            video_path.unlink(missing_ok=True)


def _read_head(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(HEAD_BYTES)
