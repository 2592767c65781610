"""Writes one MCAP file. Bytes that fail to write stay buffered and are retried, so the file stays contiguous."""

import os
from compression import zstd
from typing import IO, Any, cast

from mcap.writer import CompressionType, IndexType, Writer

from sprayerd.core.events import Observation
from sprayerd.recording import messages
from sprayerd.recording.codec import OBSERVATION_ENCODING, build_json_schema, encode_message, get_topic
from sprayerd.recording.paths import HEADER_COPY_MEDIA_TYPE, HEADER_COPY_NAME
from sprayerd.recording.schemas import SCHEMAS

# No message can be interpreted without the header. It is copied at this offset from its end, then each time the file
# has grown by this factor, and on closing.
HEADER_COPY_OFFSET_BYTES = 16_384
HEADER_COPY_FACTOR = 16


class _WriteBuffer:
    def __init__(self) -> None:
        self.pending = bytearray()
        self._written_bytes = 0

    def write(self, data: bytes) -> None:
        self.pending += data
        self._written_bytes += len(data)

    def tell(self) -> int:
        return self._written_bytes

    def flush(self) -> None:
        pass


class McapWriter:
    def __init__(
        self, descriptor: int, run_start: messages.RunStartRecord, encoded_job: bytes, *, is_durable: bool
    ) -> None:
        self._descriptor, self._run_start, self._is_durable = descriptor, run_start, is_durable
        self._buffer = _WriteBuffer()
        # Uncompressed chunks keep every message before a truncation readable. Observations are compressed by the codec.
        self._writer: Any = Writer(
            cast(IO[bytes], self._buffer),
            compression=CompressionType.NONE,
            index_types=IndexType.CHUNK | IndexType.METADATA,
        )
        self._writer.start()
        self._writer.add_metadata(messages.METADATA_NAME, {"version": str(messages.FORMAT_VERSION)})
        # All channels are declared at the start, so that damage to a later chunk loses only that chunk.
        self._channels = {
            message_type: self._register_channel(message_type)
            for message_type, schema in SCHEMAS.items()
            if schema.topic not in ("", "/job")
        }
        self.write_message(run_start, run_start.start_s)
        self._write_to_channel(self._writer.register_channel("/job", "json", 0), encoded_job, run_start.start_s, 0)
        self._writer.flush()  # type: ignore[no-untyped-call]
        self._header_copy = zstd.compress(self._buffer.pending, options={zstd.CompressionParameter.checksum_flag: 1})
        self._next_copy_bytes = self._buffer.tell() + HEADER_COPY_OFFSET_BYTES

    @property
    def pending_bytes(self) -> int:
        return len(self._buffer.pending)

    def write_message(self, message: object, at_s: float, sequence: int = 0) -> None:
        self.write_encoded(type(message), encode_message(message), at_s, sequence)

    def write_encoded(self, message_type: type, data: bytes, at_s: float, sequence: int = 0) -> None:
        self._write_to_channel(self._channels[message_type], data, at_s, sequence)

    def _write_to_channel(self, channel_id: int, data: bytes, at_s: float, sequence: int) -> None:
        log_ns = max(0, round(1e9 * self._run_start.start_unix_s) + round(1e9 * (at_s - self._run_start.start_s)))
        self._writer.add_message(channel_id, log_ns, data, log_ns, sequence % 2**32)

    def _register_channel(self, message_type: type) -> int:
        if message_type is Observation:
            return int(self._writer.register_channel(get_topic(message_type), OBSERVATION_ENCODING, 0))
        schema = self._writer.register_schema(SCHEMAS[message_type].name, "jsonschema", build_json_schema(message_type))
        return int(self._writer.register_channel(get_topic(message_type), "json", schema))

    def flush(self) -> None:
        """After an OSError, the next call resumes at the same byte."""
        self._writer.flush()
        if self._buffer.tell() >= self._next_copy_bytes:
            self._copy_header()
        self._drain_buffer()

    def close(self, *, is_continued: bool = False) -> None:
        try:
            self._writer.flush()
            self._copy_header()
            if is_continued:
                metadata = {"version": str(messages.FORMAT_VERSION), messages.CONTINUED_KEY: "true"}
                self._writer.add_metadata(messages.METADATA_NAME, metadata)
            self._writer.finish()
            self._drain_buffer()
        finally:
            os.close(self._descriptor)

    def _copy_header(self) -> None:
        self._writer.add_attachment(0, 0, HEADER_COPY_NAME, HEADER_COPY_MEDIA_TYPE, self._header_copy)
        self._next_copy_bytes = HEADER_COPY_FACTOR * self._buffer.tell()

    def _drain_buffer(self) -> None:
        pending = self._buffer.pending
        while pending:
            del pending[: os.write(self._descriptor, pending)]
        if self._is_durable:
            os.fsync(self._descriptor)
