"""Reads a recorded CAN bus: every layout of `candump`, and the Vector and PEAK formats that python-can reads."""

import codecs
import re
from collections.abc import Iterator
from datetime import UTC, datetime
from itertools import chain, islice
from pathlib import Path

import can

from sprayerd.errors import SprayerError

VENDOR_SUFFIXES = (".asc", ".blf", ".trc")
COLOUR_PATTERN = re.compile(r"\x1b\[[\d;]*m")  # `candump -c`
FRAME_PATTERN = re.compile(
    r"""\s*(?:\(\s*(?P<time>[\d.:\- ]+)\))?\s*\S+\s+(?:[RT]X\s+[B-]\s+[E-]\s+)?(?P<id>[\dA-F]{3}|[\dA-F]{8})
    (?:\#(?:\#[\dA-F]|R\d?)?(?P<packed>(?:[\dA-F]{2})*)(?:_[\dA-F])?(?:\s+[RT])?\s*$  # `-L` and `-l`
    |\s+[\[{](?P<length>[\dA-F]{1,2})[\]}](?P<columns>.*))""",
    re.VERBOSE | re.IGNORECASE,
)
# `candump -td` and `-tz` have one format. With deltas, about half of an identifier's timestamps do not increase.
DELTA_TEST_FRAME_COUNT, MIN_DELTA_FRACTION = 2000, 0.25
MAX_DELTA_S = 1000.0
MIN_RESET_S = 0.5  # a larger backward step starts a new timeline, as where logs were concatenated


def read_can_log(path: Path) -> Iterator[tuple[float, can.Message]]:
    """Yield the time since the first frame, which never decreases, and the frame."""
    frames = _read_vendor_log(path) if path.suffix.lower() in VENDOR_SUFFIXES else _read_candump(path)
    first_frames = list(islice(frames, DELTA_TEST_FRAME_COUNT))
    if not first_frames:
        return
    has_deltas, origin_s, elapsed_s = _has_delta_timestamps(first_frames), first_frames[0].timestamp, 0.0
    for frame in chain(first_frames, frames):
        if has_deltas:
            elapsed_s += frame.timestamp
        elif frame.timestamp - origin_s < elapsed_s - MIN_RESET_S:
            origin_s = frame.timestamp - elapsed_s
        else:
            elapsed_s = max(elapsed_s, frame.timestamp - origin_s)
        yield elapsed_s - origin_s * has_deltas, frame


def _has_delta_timestamps(frames: list[can.Message]) -> bool:
    previous_s: dict[int, float] = {}
    is_increasing = []
    for frame in frames:
        if (key := frame.arbitration_id) in previous_s:
            is_increasing.append(frame.timestamp > previous_s[key])
        previous_s[key] = frame.timestamp
    return frames[0].timestamp < MAX_DELTA_S and is_increasing.count(False) > MIN_DELTA_FRACTION * len(is_increasing)


def _read_vendor_log(path: Path) -> Iterator[can.Message]:
    try:
        with can.LogReader(path) as reader:
            yield from reader
    except Exception as error:  # each format's reader raises different exception types
        raise SprayerError(f"cannot parse {path} as a {path.suffix} CAN log: {error}") from error


def _read_candump(path: Path) -> Iterator[can.Message]:
    with path.open("rb") as binary_file:
        is_utf16 = binary_file.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)  # as PowerShell redirects output
    with path.open(encoding="utf-16" if is_utf16 else "utf-8-sig", errors="replace") as file:
        for line_number, raw_line in enumerate(file, 1):
            line = COLOUR_PATTERN.sub("", raw_line)
            try:
                if frame := _parse_line(line):
                    yield frame
            except ValueError as error:
                if line.endswith("\n"):  # an interrupted capture ends in a partial line
                    raise SprayerError(
                        f"cannot parse line {line_number} of {path}, {line.strip()!r:.100}: {error}"
                    ) from error


def _parse_line(line: str) -> can.Message | None:
    """Return None for a title, a comment, or the description of an error frame."""
    if not (match := FRAME_PATTERN.match(line)):
        if re.match(r"\s*\(\s*\d", line):
            raise ValueError("it is not a frame in a layout of `candump`")
        return None
    if not (time_text := match["time"]):
        raise ValueError("it has no timestamp; record with `candump -L`, or add `-ta`")
    is_date = ":" in time_text
    return can.Message(
        datetime.fromisoformat(time_text).replace(tzinfo=UTC).timestamp() if is_date else float(time_text),
        int(match["id"], 16),
        data=_parse_columns(match) if match["length"] else bytes.fromhex(match["packed"]),
    )


def _parse_columns(match: re.Match[str]) -> bytes:
    columns = match["columns"]
    if columns.lstrip().startswith("remote"):
        return b""
    # `candump -8` prints a length code above 8 in braces, for a frame of 8 bytes.
    byte_count = 8 if match.string[match.end("length")] == "}" else int(match["length"])
    tokens = columns.replace("`", " ").split()[:byte_count]
    data = bytes(int(token, 2 if len(token) == 8 else 16) for token in tokens if len(token) in (2, 8))  # `-i` is binary
    if len(data) != byte_count:
        raise ValueError(f"expected {byte_count} bytes, got {len(data)}")
    return data[::-1] if "`" in columns.partition("'")[0] else data  # `-S` swaps the bytes
