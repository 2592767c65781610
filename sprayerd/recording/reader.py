"""Reads a recording across all its parts."""

import heapq
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, get_args

from sprayerd.config.camera import redact_source
from sprayerd.core.events import Event, FaultChange, RunEnded, Tick, ValveEdgesFired
from sprayerd.errors import SprayerError
from sprayerd.recording import paths as recording_paths
from sprayerd.recording.codec import decode_message, get_decoder, get_topic
from sprayerd.recording.job import JobRecord
from sprayerd.recording.mcap_scanner import EventPosition, McapScanner, RawMessage, RecordingHeader, read_header
from sprayerd.recording.messages import OBSERVATION_BUFFER_S, GapRecord, RunStartRecord, StateRecord

# A replay generates its own ticks, valve edges and end event.
INPUT_EVENT_TYPES = tuple(
    message_type for message_type in get_args(Event) if message_type not in (Tick, ValveEdgesFired, RunEnded)
)
REORDER_WINDOW_NS = round(2e9 * OBSERVATION_BUFFER_S)


def read_ordered_events(recording: RecordingReader, message_types: Sequence[type]) -> Iterator[Event]:
    pending: list[tuple[int, int, int, type, RawMessage]] = []
    for read_index, (part_index, message_type, raw_message) in enumerate(recording.read_raw_messages(*message_types)):
        heapq.heappush(pending, (part_index, raw_message.sequence, read_index, message_type, raw_message))
        while pending[0][-1].log_ns < raw_message.log_ns - REORDER_WINDOW_NS:
            yield recording.decode_raw_message(*heapq.heappop(pending)[-2:])
    while pending:
        yield recording.decode_raw_message(*heapq.heappop(pending)[-2:])


# A part that resumes within this time of the previous part's last event follows it directly.
MAX_PART_SPACING_S = 1.0
# A job's first part has a message, other than its header, within this time of the start.
MAX_START_DELAY_S = 5.0
MAX_LISTED_INTERVALS = 20


class MissingHeaderError(SprayerError):
    """No part of the recording has a readable job description."""


class _RecordingPart(NamedTuple):
    path: Path
    number: int  # from its file name, so 1 if it was renamed
    topics: dict[int, str]
    first_event: EventPosition | None
    starts_with_job: bool  # by its times and sequence numbers
    restart_gap: GapRecord | None  # the first message of a restarted recorder


class RecordingReader:
    def __init__(self, path: Path, *other_paths: Path) -> None:
        """Open the run of `path`, from the given files and any sibling files that are named as their parts."""
        if not path.is_file():
            raise SprayerError(f"there is no recording {path}")
        self.open_warnings: list[str] = []  # from the headers alone
        headers = self._read_headers([path, *other_paths])
        candidates = sorted(headers.values(), key=lambda header: not header.is_verified)
        run_start = headers[path].run_start or next(
            (header.run_start for header in candidates if header.run_start), None
        )
        header = next((header for header in candidates if header.run_start == run_start and header.job), None)
        if run_start is None or header is None or header.job is None:
            raise MissingHeaderError(f"{path} ends, or is damaged, before its job's description: nothing can be read")
        self.path, self.version = path, header.version
        self.run_start: RunStartRecord = run_start
        self.job: JobRecord = self.decode_raw_message(JobRecord, header.job)
        self._parts = self._order_parts(
            self._open_part(part_path, part_header.topics if part_header.is_verified else header.topics)
            for part_path, part_header in headers.items()
            if part_header.run_start in (run_start, None)
        )
        self.path = self._parts[0].path
        if not header.is_verified:
            self.open_warnings.append(
                f"the header of {self.path.name} fails its checksum; check the job's configuration"
            )
        # These are set by a complete pass of `read_raw_messages`.
        self.is_closed = False
        self.damaged_intervals_s: list[tuple[float, float]] = []  # on the daemon's clock, in order
        self._read_warnings: list[str] = []

    @property
    def paths(self) -> list[Path]:
        return [part.path for part in self._parts]

    def read_raw_messages(self, *message_types: type) -> Iterator[tuple[int, type, RawMessage]]:
        """Yield (part index, message type, raw message) in file order."""
        types_by_topic = {get_topic(message_type): message_type for message_type in message_types}
        losses: list[tuple[str, float, float]] = []  # the cause, and the interval
        warnings: list[str] = []
        previous_part, previous_scanner = None, None
        last_event: EventPosition | None = None
        for index, part in enumerate(self._parts):
            last_s = self.to_daemon_s(last_event.log_ns) if last_event else self.run_start.start_s
            last_s = max(last_s, losses[-1][2]) if losses else last_s
            if last_event and part.first_event and part.first_event.log_ns < last_event.log_ns:
                warnings.append(f"{part.path} was not read: it overlaps an earlier file of the same job")
                continue
            scanner = McapScanner(part.path, part.topics, types_by_topic)
            for raw_message in scanner:
                yield index, types_by_topic[raw_message.topic], raw_message
            is_start_damaged = any(from_ns is None for from_ns, _ in scanner.damaged_intervals_ns)
            if part.first_event and not is_start_damaged:
                resume_s = part.restart_gap.from_s if part.restart_gap else self.to_daemon_s(part.first_event.log_ns)
                if cause := _explain_discontinuity(previous_part, previous_scanner, part, resume_s - last_s):
                    losses.append((cause, last_s, max(last_s, resume_s)))
            for from_ns, to_ns in scanner.damaged_intervals_ns:
                from_s = last_s if from_ns is None else self.to_daemon_s(from_ns)
                to_s = from_s if to_ns is None else max(from_s, self.to_daemon_s(to_ns))
                losses.append((f"{part.path.name} is damaged", from_s, to_s))
            if not (scanner.last_event or scanner.is_closed) and last_event:
                warnings.append(f"{part.path.name} is empty, as after a full disk or a power cut")
            previous_part, previous_scanner, last_event = part, scanner, scanner.last_event or last_event
        assert previous_part and previous_scanner
        end = self._format_time(self.to_daemon_s(last_event.log_ns) if last_event else self.run_start.start_s)
        if previous_scanner.is_continued:
            warnings.append(f"{previous_part.path.name} continues after {end} in a file that is not in its directory")
        if not previous_scanner.is_closed:
            warnings.append(f"{previous_part.path.name} was not closed; the job is read up to {end}")
        self.is_closed = previous_scanner.is_closed and not previous_scanner.is_continued
        self.damaged_intervals_s = [(from_s, to_s) for _, from_s, to_s in losses]
        self._read_warnings = [*self._describe_losses(losses), *warnings]

    def read_messages(self, *message_types: type) -> Iterator[Any]:
        return (
            self.decode_raw_message(message_type, raw_message)
            for _, message_type, raw_message in self.read_raw_messages(*message_types)
        )

    def dispatch_messages(self, handlers: Mapping[type, Callable[[Any], None]], struct_types: Container[type]) -> None:
        """A message of `struct_types` is passed as a struct with the same fields, which is several times faster."""
        decoders = {key: get_decoder(key).decode for key in handlers if key in struct_types}
        for _, message_type, raw_message in self.read_raw_messages(*handlers):
            try:
                message = decoders[message_type](raw_message.data)
            except KeyError, ValueError:  # this also reports a damaged message
                message = self.decode_raw_message(message_type, raw_message)
            handlers[message_type](message)

    def decode_raw_message(self, message_type: type, raw_message: RawMessage) -> Any:
        try:
            message: object = decode_message(message_type, raw_message.data)
            return _redact_passwords(message) if self.version == 1 else message
        except (ValueError, KeyError, TypeError) as error:
            raise SprayerError(f"{self.path} has a damaged {raw_message.topic} message: {error}") from error

    def get_frame_path(self, camera_index: int, exposure_s: float) -> Path | None:
        """Return None if the frame was not stored or has been evicted."""
        return self.frame_paths.get(
            recording_paths.format_frame_name(camera_index, exposure_s - self.run_start.start_s)
        )

    @cached_property
    def frame_paths(self) -> dict[str, Path]:
        directories = {
            recording_paths.get_frames_directory(recording_paths.parse_part_path(path)[0]) for path in self._all_paths
        }
        return {path.name: path for directory in directories for path in directory.glob("*/*.jpg")}

    @property
    def warnings(self) -> list[str]:
        return [*self._read_warnings, *self.open_warnings]

    def _read_headers(self, paths: Sequence[Path]) -> dict[Path, RecordingHeader]:
        headers = {path: read_header(path) for path in paths}
        for first_path in dict.fromkeys(recording_paths.parse_part_path(path)[0] for path in paths):
            for path in recording_paths.list_parts(first_path).values():
                try:
                    headers[path] = headers.get(path) or read_header(path)
                except SprayerError as error:
                    self.open_warnings.append(f"{error}; it was not read")
        self._all_paths = list(headers)
        return headers

    def _open_part(self, path: Path, topics: dict[int, str]) -> _RecordingPart:
        scanner, restart_gap = (
            McapScanner(path, topics, set(topics.values()) - {get_topic(RunStartRecord), get_topic(JobRecord)}),
            None,
        )
        starts_with_job = False
        for raw_message in scanner:
            starts_with_job |= self.to_daemon_s(raw_message.log_ns) <= self.run_start.start_s + MAX_START_DELAY_S
            if scanner.last_event:
                starts_with_job |= scanner.last_event.sequence == 0
                break
            if raw_message.topic == get_topic(GapRecord) and restart_gap is None:
                with suppress(ValueError):
                    gap = decode_message(GapRecord, raw_message.data)
                    restart_gap = None if gap.only_observations else gap
        return _RecordingPart(
            path, recording_paths.parse_part_path(path)[1], topics, scanner.last_event, starts_with_job, restart_gap
        )

    def _order_parts(self, parts: Iterable[_RecordingPart]) -> list[_RecordingPart]:
        """Sort by time, since names may have changed, and keep the most complete of any copies."""
        copies: dict[tuple[int, int, int], list[_RecordingPart]] = {}
        log_ns = 0
        for part in sorted(parts, key=lambda part: part.number):
            # A part without events follows the part with the preceding number.
            log_ns, sequence = part.first_event or (log_ns, 2**32)
            copies.setdefault((log_ns, sequence, 0 if part.first_event else part.number), []).append(part)
        return [max(group, key=_count_messages) if len(group) > 1 else group[0] for _, group in sorted(copies.items())]

    def to_daemon_s(self, log_ns: int) -> float:
        return self.run_start.start_s + (log_ns - round(1e9 * self.run_start.start_unix_s)) / 1e9

    def _format_time(self, at_s: float) -> str:
        return f"{at_s - self.run_start.start_s:.2f} s"

    def _describe_losses(self, losses: Sequence[tuple[str, float, float]]) -> Iterator[str]:
        intervals_by_cause: dict[str, list[str]] = {}
        for cause, from_s, to_s in losses:
            interval = f"from {self._format_time(from_s)} to {self._format_time(to_s)}"
            intervals_by_cause.setdefault(cause, []).append(
                interval if to_s > from_s else f"at {self._format_time(from_s)}"
            )
        for cause, intervals in intervals_by_cause.items():
            if len(intervals) > MAX_LISTED_INTERVALS:
                intervals[MAX_LISTED_INTERVALS:] = [f"in {len(intervals) - MAX_LISTED_INTERVALS} later intervals"]
            yield f"{cause}: messages are lost {', '.join(intervals)} after the job's start"


def _redact_passwords(message: Any) -> Any:
    """Version 1 stored a password in a camera URL's path or query, and in faults that quote the URL."""
    match message:
        case JobRecord():
            cameras = [camera | {"source": redact_source(camera["source"])} for camera in message.config["camera"]]
            return replace(message, config=message.config | {"camera": cameras})
        case FaultChange():
            return replace(message, detail=redact_source(message.detail))
        case StateRecord():
            faults = tuple(fault._replace(detail=redact_source(fault.detail)) for fault in message.faults)
            return replace(message, faults=faults)
    return message


def _count_messages(part: _RecordingPart) -> tuple[int, bool]:
    """Return the number of readable messages, and whether the file was closed."""
    scanner = McapScanner(part.path, part.topics, set(part.topics.values()))
    return sum(1 for _ in scanner), scanner.is_closed


def _explain_discontinuity(
    previous: _RecordingPart | None, previous_scanner: McapScanner | None, part: _RecordingPart, spacing_s: float
) -> str:
    """Return why messages are missing before `part`, which resumes after `spacing_s`, or "" if none are."""
    assert part.first_event
    expected_number = previous.number + 1 if previous else 1
    first_path = recording_paths.parse_part_path(part.path)[0]
    if previous and recording_paths.parse_part_path(previous.path)[0] == first_path and part.number > expected_number:
        return f"{recording_paths.get_part_path(first_path, expected_number).name} is missing"
    if spacing_s <= MAX_PART_SPACING_S and (part.restart_gap or not previous_scanner or previous_scanner.is_closed):
        return ""
    if previous and previous_scanner and not previous_scanner.is_closed:
        return f"{previous.path.name} is truncated, or the part after it is missing"
    if part.restart_gap is None:  # events can be sparse, so their spacing alone proves no loss
        if previous_scanner is None:
            is_consecutive = part.number == 1 and part.starts_with_job
        else:
            last_event = previous_scanner.last_event
            is_next_event = last_event is not None and part.first_event.sequence == last_event.sequence + 1
            is_consecutive = is_next_event or (previous_scanner.is_continued and part.number == expected_number)
        if is_consecutive:
            return ""
    return f"the part before {part.path.name} is missing"
