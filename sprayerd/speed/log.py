"""Speeds from a CSV file, on the video's clock."""

import csv
import math
import re
import statistics
from array import array
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, islice, pairwise
from pathlib import Path

from sprayerd.config.speed import LogConfig
from sprayerd.core.events import TIMEOUT_INTERVAL_COUNT, Position, SpeedSample
from sprayerd.errors import SprayerError
from sprayerd.speed.log_columns import MILLISECOND_S, OPTIONAL_COLUMNS, REQUIRED_COLUMNS, LogColumns, is_header
from sprayerd.speed.source import Reading, check_recording

MAX_TITLE_LINES = 20
MIN_TIMEOUT_S = 1.0
# Before a longer row interval the sample is repeated, so that the last acceleration is not extrapolated over it.
SPARSE_INTERVAL_S, REPEAT_DELAY_S = 1.5, 0.01
COMMENT_PATTERN = re.compile(r"#(?![A-Z/0]+[!?]|N/A|#+$)")  # but not a spreadsheet's #DIV/0!
GROUPED_NUMBER_PATTERN = re.compile(r"\d{1,3}(?:([,.\s'])\d{3})+(?!\1)[,.]\d+")  # 1,200.5 or 1.200,5 or 1 200,5
AMBIGUOUS_NUMBER_PATTERN = re.compile(r"[1-9]\d{0,2}[,.]\d{3}")  # thousands, or three decimals


class SpeedLog:
    is_recorded = True

    def __init__(self, config: LogConfig, priority: int) -> None:
        self._config, self._priority = config, priority
        self._columns = _read_columns(config.path)
        # A log may have any sample rate, so the timeout scales with its median interval.
        median_interval_s = statistics.median(
            end_s - start_s for start_s, end_s in pairwise(self._columns["time_s"][:1000])
        )
        self._timeout_s = config.timeout_s or max(MIN_TIMEOUT_S, TIMEOUT_INTERVAL_COUNT * median_interval_s)

    def generate_readings(self, start_s: float) -> Iterator[Reading]:
        config = self._config
        next_times_s = chain(islice(self._columns["time_s"], 1, None), [-math.inf])
        for next_s, *row in zip(next_times_s, *self._columns.values(), strict=True):
            time_s, speed_mps, latitude, longitude, course_deg, yaw_rate_dps = row
            at_s, yaw_rate_rps = start_s + time_s, None if math.isnan(yaw_rate_dps) else math.radians(yaw_rate_dps)
            measured_s = at_s - config.lag_ms / 1000
            at_s, speed_mps = max(at_s, measured_s), speed_mps * config.scale
            sample = SpeedSample(
                at_s, measured_s, speed_mps, self._timeout_s, config.noise_mps, yaw_rate_rps, self._priority
            )
            yield sample
            if not math.isnan(latitude + longitude):
                yield Position(at_s, measured_s, latitude, longitude, None if math.isnan(course_deg) else course_deg)
            if SPARSE_INTERVAL_S < next_s - time_s < self._timeout_s - REPEAT_DELAY_S:
                yield replace(sample, at_s=at_s + REPEAT_DELAY_S, measured_s=measured_s + REPEAT_DELAY_S)


def _read_columns(path: Path) -> dict[str, array[float]]:
    """Return every column, with times in seconds and speeds in m/s."""
    check_recording(path)
    columns = {name: array("d") for name in REQUIRED_COLUMNS + OPTIONAL_COLUMNS}
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        header_line, delimiter, header, titles = _find_header(file, path)
        reader = csv.reader(file, delimiter=delimiter, skipinitialspace=True)
        try:
            layout = LogColumns(header)
            for title in titles:
                layout.read_units_row(title)
            for row in reader:
                if not "".join(row).strip() or layout.read_units_row(row) or COMMENT_PATTERN.match(row[0]):
                    continue
                if "".join(row[len(header) :]).strip():
                    raise ValueError("there are more values than columns; with decimal commas, separate by semicolons")
                for name, values in columns.items():
                    text, factor = layout.get_cell(row, name), layout.get_factor(name)
                    if (
                        factor == MILLISECOND_S
                        and AMBIGUOUS_NUMBER_PATTERN.fullmatch(text)
                        and ("," in text or delimiter == ";")
                    ):
                        raise ValueError(f"the time {text!r} ms is ambiguous; save it without thousands separators")
                    values.append(_parse_number(name, text) * factor)
                times_s = columns["time_s"]
                if len(times_s) > 1 and times_s[-1] < times_s[-2]:
                    raise ValueError("time_s runs backwards; sort the rows by time")
        except (ValueError, csv.Error) as error:
            raise SprayerError(f"{path}, line {header_line + reader.line_num}: {error}") from error
    if len(columns["time_s"]) < 2:
        raise SprayerError(f'{path} needs at least two rows; for a constant speed use source = "fixed"')
    return columns


def _find_header(lines: Iterator[str], path: Path) -> tuple[int, str, list[str], list[list[str]]]:
    """Return the header's line number, its delimiter, its cells, and the rows above it."""
    titles: list[str] = []
    for line_number, line in enumerate(islice(lines, MAX_TITLE_LINES), 1):
        for delimiter in ",;\t| ":
            cells = _split_line(line, delimiter)
            # Split at spaces, a title such as "Speed against time" would match as a header with bare names.
            if is_header(cells) and (delimiter != " " or "_" in line):
                return line_number, delimiter, cells, [_split_line(title, delimiter) for title in titles]
        titles.append(line)
    raise SprayerError(
        f"{path} has no header with the columns time_s and speed_mps (or time_ms, speed_kmh, speed_mph); "
        "save it as UTF-8 CSV with both"
    )


def _split_line(line: str, delimiter: str) -> list[str]:
    return [] if "\0" in line else next(csv.reader([line[:4096]], delimiter=delimiter, skipinitialspace=True), [])


def _parse_number(name: str, text: str) -> float:
    if not text.strip() and name in OPTIONAL_COLUMNS:
        return math.nan
    if grouped_match := GROUPED_NUMBER_PATTERN.fullmatch(text.strip()):
        text = text.replace(grouped_match[1], "")
    try:
        # Speeds and angles are below 1000, and a time misparsed by a factor of 1000 fails the monotonicity check.
        value = float(text.replace(",", ".").replace("−", "-"))
    except ValueError:
        value = math.nan
    if not abs(value) <= {"latitude": 90, "longitude": 180}.get(name, 1e12):
        raise ValueError(f"{name} is {text[:40]!r}, which is not a number in its valid range")
    return value
