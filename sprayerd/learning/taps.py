"""The taps file: CSV with the columns `image`, `x`, `y` and `class`."""

import csv
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PureWindowsPath
from typing import Literal, get_args

from sprayerd.datasets.image_sequence import ImageSequence
from sprayerd.errors import SprayerError
from sprayerd.files import write_atomically

TapClass = Literal["ground", "crop", "weed"]
CLASSES: tuple[TapClass, ...] = get_args(TapClass)
GROUND, CROP, WEED = range(len(CLASSES))
COLUMNS = ("image", "x", "y", "class")
MAX_TAP_COUNT = 2000
MAX_FILE_BYTES = 2**20
MAX_TITLE_LINES = 20


@dataclass(frozen=True)
class Tap:
    image_index: int  # in the image sequence
    x_px: float  # in the upright image at its full size
    y_px: float
    class_index: int  # in CLASSES
    source: str = field(default="", compare=False)  # the file and row, for error messages

    def check_bounds(self, image_name: str, size_px: tuple[int, int]) -> None:
        if not (0 <= self.x_px <= size_px[0] and 0 <= self.y_px <= size_px[1]):
            raise SprayerError(
                f"{self.source}: the point x={self.x_px:g}, y={self.y_px:g} is outside image {image_name}, "
                f"which is {size_px[0]}×{size_px[1]} pixels"
            )


def read_taps(path: Path, sequence: ImageSequence) -> list[Tap]:
    """Repeated rows count once. Raises SprayerError with the row's number, as a spreadsheet shows it."""
    if not path.is_file() or path.stat().st_size > MAX_FILE_BYTES:
        raise SprayerError(f"{path} must be a CSV file of at most {MAX_FILE_BYTES} bytes")
    lines = path.read_text("utf-8-sig", "replace").splitlines(keepends=True)
    header_count, delimiter, header = _find_header(lines, path)
    taps: dict[tuple[int, float, float], Tap] = {}
    indices_by_name = {name: index for index, name in enumerate(sequence.names)}
    for row_number, cells in enumerate(_split_rows(lines[header_count:], delimiter, path), header_count + 1):
        source = f"{path}, row {row_number}"
        try:
            if not any(cells) or _normalize_header(cells) == header or _is_comment(cells, indices_by_name):
                continue
            if any(cells[len(header) :]):
                raise ValueError("there are more values than columns; with decimal commas, separate by semicolons")
            values = dict.fromkeys(COLUMNS, "") | dict(zip(header, cells, strict=False))
            image_index = _find_image_index(values["image"], indices_by_name, sequence)
            point = image_index, _parse_number("x", values["x"]), _parse_number("y", values["y"])
            tap = Tap(*point, parse_class(values["class"]), source)
            if (earlier := taps.setdefault(point, tap)) != tap:
                raise ValueError(f"the same point is {CLASSES[earlier.class_index]} in {earlier.source}")
            if len(taps) > MAX_TAP_COUNT:
                raise ValueError(f"there are more than {MAX_TAP_COUNT} taps")
        except ValueError as error:
            raise SprayerError(f"{source}: {error}") from error
    return list(taps.values())


def check_classes(taps: Sequence[Tap], path: Path) -> None:
    """Raise SprayerError unless `taps`, which were read from `path`, include crop and weeds."""
    present_indices = {tap.class_index for tap in taps}
    if missing_names := [CLASSES[index] for index in (CROP, WEED) if index not in present_indices]:
        location = f"{taps[0].source} to {taps[-1].source.rpartition(' ')[2]}" if taps else path
        raise SprayerError(f"{location}: no row has the class {' or '.join(missing_names)}; tap both crop and weeds")


def write_taps(path: Path, taps: Iterable[Tap], sequence: ImageSequence) -> None:
    rows = ((sequence.names[tap.image_index], tap.x_px, tap.y_px, CLASSES[tap.class_index]) for tap in taps)
    with write_atomically(path) as temporary_path, temporary_path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([COLUMNS, *rows])


def parse_class(text: str) -> int:
    if (name := text.casefold().removesuffix("s")) not in CLASSES:
        raise ValueError(f"class must be crop, weed or ground, got {text[:40]!r}")
    return CLASSES.index(name)


def _split_rows(lines: Sequence[str], delimiter: str, path: Path) -> list[list[str]]:
    try:
        return [[cell.strip() for cell in row] for row in csv.reader(lines, delimiter=delimiter, skipinitialspace=True)]
    except csv.Error as error:
        raise SprayerError(f"{path} is not valid CSV: {error}") from error


def _normalize_header(cells: Sequence[str]) -> list[str]:
    return [cell.casefold().lstrip("\ufeff# ").removesuffix("(px)").rstrip() for cell in cells]


def _is_comment(cells: Sequence[str], indices_by_name: dict[str, int]) -> bool:
    return cells[0].startswith("#") and cells[0] not in indices_by_name and len(cells) < len(COLUMNS)


def _find_header(lines: Sequence[str], path: Path) -> tuple[int, str, list[str]]:
    """Return the header's row number, its delimiter and its column names."""
    for row_number, line in enumerate(lines[:MAX_TITLE_LINES], 1):
        for delimiter in ",;\t|":
            header = _normalize_header(_split_rows([line[:4096]], delimiter, path)[0])
            if all(header.count(name) == 1 for name in COLUMNS):
                return row_number, delimiter, header
    raise SprayerError(f"{path} has no header row with the columns {', '.join(COLUMNS)}; save it as UTF-8 CSV")


def _parse_number(column: str, text: str) -> float:
    whole, separator, fraction = text.replace(",", ".").partition(".")
    if separator and len(whole) == 1 and whole != "0" and len(fraction) == 3 and fraction != "000":
        raise ValueError(f"{column} is {text!r}, which is ambiguous; save it without thousands separators")
    try:
        value = float(whole + separator + fraction)
    except ValueError:
        value = math.nan
    if not math.isfinite(value):
        raise ValueError(f"{column} must be a number, got {text[:40]!r}")
    return value


def _find_image_index(text: str, indices_by_name: dict[str, int], sequence: ImageSequence) -> int:
    if text in indices_by_name:
        return indices_by_name[text]
    if sequence.is_video:
        frame_number = _parse_number("image (a frame's number)", text)
        if not (frame_number.is_integer() and 0 <= frame_number < len(sequence.names)):
            raise ValueError(f"{sequence.path} has frames 0 to {len(sequence.names) - 1}, got {text[:40]!r}")
        return int(frame_number)
    name = PureWindowsPath(text).name.casefold()
    matches = [
        index for other, index in indices_by_name.items() if name in (other.casefold(), Path(other).stem.casefold())
    ]
    if len(matches) != 1:
        raise ValueError(f"{sequence.path} has {'several images' if matches else 'no image'} named {text[:80]!r}")
    return matches[0]
