"""Reads one MCAP file sequentially, and resynchronizes after damage.

The mcap package's readers need the index at the end, stop at the first damage, and take three times as long.
"""

import json
import mmap
import re
import struct
import zlib
from collections.abc import Container, Generator, Iterator
from compression import zstd
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple, get_args

from mcap.opcode import Opcode
from mcap.writer import MCAP0_MAGIC

from sprayerd.core.events import Event, Observation, Tick
from sprayerd.errors import SprayerError
from sprayerd.recording.codec import OBSERVATION_ENCODING, decode_message, get_topic
from sprayerd.recording.messages import CONTINUED_KEY, FORMAT_VERSION, METADATA_NAME, RunStartRecord
from sprayerd.recording.paths import HEADER_COPY_MEDIA_TYPE, HEADER_COPY_NAME

MAX_RECORD_BYTES = 300 * 1024**2
BLOCK_BYTES = 4096
# A failed block of a disk reads as one of these. No message contains either.
_FILL_PATTERNS = bytes(64), b"\xff" * 64
_RECORD_HEADER = struct.Struct("<BQ")  # opcode, length
_CHUNK_HEADER = struct.Struct("<xQ8xQQI12x")  # record length, last log time, length of the records, CRC
_MESSAGE_HEADER = struct.Struct("<HIQ8x")  # channel, sequence, log time
_MESSAGE_OPCODE = int(Opcode.MESSAGE)
_MESSAGE_HEADER_BYTES = _RECORD_HEADER.size + _MESSAGE_HEADER.size
_AUXILIARY_OPCODES = Opcode.HEADER, Opcode.METADATA, Opcode.ATTACHMENT
# These topics are written in time order, so they bound any damage between them. Observations may be buffered.
_ORDERED_TOPICS = {
    get_topic(message_type) for message_type in get_args(Event) if message_type not in (Observation, Tick)
}
# Format 1 has no copy of its header, but always numbers its channels in this order.
_FORMAT_1_TOPICS = (
    *("/speed_sample", "/position", "/look", "/ground_slid", "/frames_dropped", "/fault_change", "/inputs"),
    *("/sections", "/switched", "/command", "/began", "/boom", "/detector", "/pose", "/state", "/totals", "/missed"),
    *("/cover", "/gap", "/job"),
)

type Buffer = bytes | mmap.mmap


def _encode_strings(*texts: str) -> bytes:
    return b"".join(struct.pack("<I", len(text)) + text.encode() for text in texts)


# A chunk stores its records' length twice and a message its time twice, so both can be found by pattern.
_CHUNK_PATTERN = re.compile(rb"\x06.{4}\0{4}.{16}(.{4}\0{4}).{4}\0{4}\1", re.DOTALL)
_MESSAGE_PATTERN = re.compile(rb"\x05.{4}\0{4}.{6}(.{8})\1", re.DOTALL)
_CHUNK_INDEX_PATTERN = re.compile(rb"\x08\x40\0{7}.{8}(.{8})", re.DOTALL)
_CHANNEL_PATTERN = re.compile(
    rb"\x04.\0{7}(.)\0.\0.\0{3}(/\w+).\0{3}(?:json|%b)" % OBSERVATION_ENCODING.encode(), re.DOTALL
)
_VERSION_PATTERN = re.compile(
    rb"%b.{4}%b.\0{3}(\d+)" % (_encode_strings(METADATA_NAME), _encode_strings("version")), re.DOTALL
)
_COMPRESSED_PATTERN = re.compile(rb"\x06.{36}(?:\x04\0{3}zstd|\x03\0{3}lz4)", re.DOTALL)
_HEADER_COPY_PATTERN = re.compile(
    re.escape(_encode_strings(HEADER_COPY_NAME, HEADER_COPY_MEDIA_TYPE)) + b"(.{8})", re.DOTALL
)
_MESSAGE_RECORD_HEADER = struct.Struct(_RECORD_HEADER.format + _MESSAGE_HEADER.format.removeprefix("<"))


class RawMessage(NamedTuple):
    sequence: int
    log_ns: int
    topic: str
    data: memoryview


class RecordingHeader(NamedTuple):
    """The readable fields of a file's header."""

    topics: dict[int, str]  # by channel ID
    run_start: RunStartRecord | None = None
    job: RawMessage | None = None
    is_verified: bool = False  # by a checksum
    version: int = FORMAT_VERSION


class EventPosition(NamedTuple):
    log_ns: int
    sequence: int


class _Chunk(NamedTuple):
    start: int
    end: int  # as declared, which may be past the end of the file
    last_ns: int
    crc: int


class McapScanner:
    """Iterates over the messages of `topics`. The attributes are complete once it is exhausted."""

    def __init__(self, path: Path, channel_topics: dict[int, str], topics: Container[str]) -> None:
        self.is_closed = False  # the file has its end marker
        self.is_continued = False  # the recording continues in another part
        self._last_event: tuple[int, int] | None = None
        # The log times on each side of lost messages. None means the start of the file, or an unknown end.
        self.damaged_intervals_ns: list[tuple[int | None, int | None]] = []
        self._path = path
        self._topics = {channel: topic for channel, topic in channel_topics.items() if topic in topics}
        self._ordered_channels = {channel for channel, topic in channel_topics.items() if topic in _ORDERED_TOPICS}
        self._is_after_damage = False
        self._last_chunk_ns: int | None = None  # of the last chunk, even if its messages are lost

    @property
    def last_event(self) -> EventPosition | None:
        return EventPosition(*self._last_event) if self._last_event else None

    def __iter__(self) -> Generator[RawMessage]:
        with self._path.open("rb") as file, _map_file(self._path) as data:
            offset = len(MCAP0_MAGIC)
            while offset < len(data) and not self.is_closed:
                offset = yield from self._read_record(file, data, offset)
            self.is_closed |= len(data) > len(MCAP0_MAGIC) and data[-len(MCAP0_MAGIC) :] == MCAP0_MAGIC
        last_event_ns = self.last_event.log_ns if self.last_event else 0
        if self._is_after_damage and (self._last_chunk_ns or 0) > last_event_ns:
            self._close_damaged_interval(self._last_chunk_ns)
        elif self._is_after_damage and self.is_closed:
            self._close_damaged_interval(None)

    def _read_record(self, file: BinaryIO, data: Buffer, offset: int) -> Generator[RawMessage, None, int]:
        """Yield the messages of the record at `offset`, and return the next offset."""
        file.seek(offset)  # intact records are not read through `data`, whose pages would stay resident
        header_bytes = file.read(_CHUNK_HEADER.size)
        opcode, length = _RECORD_HEADER.unpack_from(header_bytes.ljust(_RECORD_HEADER.size, b"\xff"))
        if chunk := _parse_chunk(header_bytes, offset):
            self._last_chunk_ns = chunk.last_ns
            records = file.read(chunk.end - offset - _CHUNK_HEADER.size)
            if zlib.crc32(records) == chunk.crc:
                yield from self._read_messages(memoryview(records))
                return chunk.end
        elif opcode == Opcode.DATA_END and length == 4:
            self.is_closed = True
            return len(data)
        elif opcode in _AUXILIARY_OPCODES and offset + _RECORD_HEADER.size + length <= len(data):
            end: int = offset + _RECORD_HEADER.size + length
            if not _find_chunk(data, offset, end):  # else its length is damaged
                self.is_continued |= opcode == Opcode.METADATA and _encode_strings(CONTINUED_KEY) in data[offset:end]
                return end
        end = min(chunk.end, len(data)) if chunk else len(data)
        end = next_chunk.start if (next_chunk := _find_chunk(data, offset + 1, end)) else end
        records_or_damage = list(_salvage_messages(data, offset + _CHUNK_HEADER.size if chunk else offset, end))
        if chunk and end == chunk.end and None not in records_or_damage:
            records_or_damage = []  # the CRC fails, but no message shows damage: any of them may be corrupt
        for record in records_or_damage:
            if record is None:
                self._is_after_damage = True
            else:
                yield from self._read_messages(record)
        self._is_after_damage |= not records_or_damage or (chunk is not None and end < chunk.end)
        if not chunk and end == len(data):  # the summary of a closed file gives its last time
            for match in _CHUNK_INDEX_PATTERN.finditer(data, offset):
                self._last_chunk_ns = int.from_bytes(match[1], "little")
        return end

    def _read_messages(self, records: memoryview) -> Iterator[RawMessage]:
        end, size_bytes, topics, ordered_channels = 0, len(records), self._topics, self._ordered_channels
        # This loop runs millions of times for a day's job.
        unpack_headers, header_bytes = _MESSAGE_RECORD_HEADER.unpack_from, _RECORD_HEADER.size
        while (data_start := end + _MESSAGE_HEADER_BYTES) <= size_bytes:
            opcode, length, channel, sequence, log_ns = unpack_headers(records, end)
            end += header_bytes + length
            if opcode == _MESSAGE_OPCODE:
                if channel in ordered_channels:
                    if self._is_after_damage:
                        self._close_damaged_interval(log_ns)
                    self._last_event = log_ns, sequence
                if channel in topics:
                    yield tuple.__new__(RawMessage, (sequence, log_ns, topics[channel], records[data_start:end]))

    def _close_damaged_interval(self, log_ns: int | None) -> None:
        self.damaged_intervals_ns.append((self.last_event.log_ns if self.last_event else None, log_ns))
        self._is_after_damage = False


def read_header(path: Path) -> RecordingHeader:
    """Read the header or, if it is damaged, a copy. Raise SprayerError for a file that is not a readable recording."""
    with _map_file(path) as data:
        first_block = data[:BLOCK_BYTES]
        version = _VERSION_PATTERN.search(first_block)
        if version and _COMPRESSED_PATTERN.search(first_block):
            raise SprayerError(f"{path} has been compressed by another program; use the file as it was recorded")
        header = _parse_header(data)
        for match in () if header.is_verified and version else _HEADER_COPY_PATTERN.finditer(data):
            with suppress(zstd.ZstdError):
                frame = data[match.end() : match.end() + min(int.from_bytes(match[1], "little"), MAX_RECORD_BYTES)]
                decompressor = zstd.ZstdDecompressor()
                header_copy = decompressor.decompress(frame, MAX_RECORD_BYTES)
                if decompressor.eof:  # so its checksum matched
                    header, version = _parse_header(header_copy), _VERSION_PATTERN.search(header_copy)
                    break
        if version and int(version[1]) > FORMAT_VERSION:
            raise SprayerError(
                f"{path} has recording format {int(version[1])}; this sprayerd reads up to {FORMAT_VERSION}: upgrade it"
            )
        if not (version or header.run_start):
            if not first_block.startswith(MCAP0_MAGIC):
                is_blank = MCAP0_MAGIC.startswith(first_block.rstrip(b"\0"))
                if not (is_blank or _find_chunk(data, 0, len(data))):
                    raise SprayerError(f"{path} is not a recording: it is not an MCAP file")
            elif data[-len(MCAP0_MAGIC) :] == MCAP0_MAGIC != first_block and "/job" not in header.topics.values():
                raise SprayerError(f"{path} is an MCAP file that sprayerd did not record")
    is_version_1 = int(version[1]) == 1 if version else "/missed" in header.topics.values()
    return header._replace(version=1) if is_version_1 else header


def read_run_start(path: Path) -> RunStartRecord | None:
    """Return the record that all parts of one run share, or None if `path` is not a readable recording."""
    with suppress(OSError, SprayerError):
        return read_header(path).run_start
    return None


def _parse_header(data: Buffer) -> RecordingHeader:
    chunk = _find_chunk(data, 0, len(data))
    if chunk and chunk.start < BLOCK_BYTES:
        end = chunk.end
        is_verified = zlib.crc32(data[chunk.start + _CHUNK_HEADER.size : end]) == chunk.crc
    else:  # the first chunk's own header is lost
        end, is_verified = chunk.start if chunk else len(data), False
    # The summary of a closed file repeats the channels.
    channels = _CHANNEL_PATTERN.findall(data, 0, end if is_verified else len(data))
    topics = {channel[0]: topic.decode() for channel, topic in channels}
    run_start = job = None
    for record in filter(None, _salvage_messages(data, 0, min(end, len(data)))):
        channel, sequence, log_ns = _MESSAGE_HEADER.unpack_from(record, _RECORD_HEADER.size)
        payload = record[_MESSAGE_HEADER_BYTES:]
        if bytes(payload).startswith(b'{"start_s":'):
            with suppress(ValueError):
                run_start = decode_message(RunStartRecord, payload)
        elif bytes(payload).startswith(b'{"name":'):
            job = RawMessage(sequence, log_ns, "/job", payload)
            format_1_topics = dict(enumerate(_FORMAT_1_TOPICS, 1))
            # Damage to one channel record can give one wrong entry.
            if (
                not is_verified
                and channel == len(format_1_topics)
                and len(topics.items() - format_1_topics.items()) < 2
            ):
                topics = format_1_topics
            break
    return RecordingHeader(topics, run_start, job, is_verified)


@contextmanager
def _map_file(path: Path) -> Iterator[Buffer]:
    with path.open("rb") as file:
        # The mapping is released with its last reference, which an exception's traceback may hold.
        yield mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if file.peek(1) else b""


def _parse_chunk(header_bytes: bytes, offset: int) -> _Chunk | None:
    """Return the chunk whose header is `header_bytes`, read at `offset`, or None if the header is inconsistent."""
    if not _CHUNK_PATTERN.match(header_bytes):
        return None
    length, last_ns, records_length, crc = _CHUNK_HEADER.unpack(header_bytes)
    is_consistent = (
        _RECORD_HEADER.size + length == _CHUNK_HEADER.size + records_length and 0 < records_length <= MAX_RECORD_BYTES
    )
    return _Chunk(offset, offset + _RECORD_HEADER.size + length, last_ns, crc) if is_consistent else None


def _find_chunk(data: Buffer, start: int, end: int) -> _Chunk | None:
    """Return the first chunk that starts in the range from `start` to `end`."""
    while match := _CHUNK_PATTERN.search(data, start, end + _CHUNK_HEADER.size - 1):
        if chunk := _parse_chunk(match[0], match.start()):
            return chunk
        start = match.start() + 1
    return None


def _salvage_messages(data: Buffer, start: int, end: int) -> Iterator[memoryview | None]:
    """Yield each well-formed message record from `start` to `end`, and None for each run of other bytes."""
    offset = start
    while match := _MESSAGE_PATTERN.search(data, offset, end):
        record_end = match.start() + _RECORD_HEADER.size + _RECORD_HEADER.unpack_from(match[0])[1]
        if match.end() < record_end <= end and _is_payload_intact(data, match.end(), record_end):
            if match.start() > start:
                yield None
            yield memoryview(data[match.start() : record_end])
            start = offset = record_end
        else:
            offset = match.start() + 1
    if start < end:
        yield None


def _is_payload_intact(data: Buffer, start: int, end: int) -> bool:
    with suppress(ValueError, KeyError, TypeError, AttributeError, RecursionError):
        if data[start] == ord("{"):
            json.loads(data[start:end].decode())
            return True
        # A damaged observation may still decompress, so require an intact boundary after it.
        precedes_record = _MESSAGE_PATTERN.match(data, end) or _CHUNK_PATTERN.match(data, end)
        precedes_truncation = data[end - 1] and not any(data[end + _CHUNK_HEADER.size : end + 2 * _CHUNK_HEADER.size])
        if precedes_record or precedes_truncation:
            payload = data[start:end]
            decode_message(Observation, payload)
            return not any(fill in payload for fill in _FILL_PATTERNS)
    return False
