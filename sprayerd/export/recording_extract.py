"""Copies the part of a recording that maps and reports read, which is about a tenth of it."""

import os
from contextlib import closing
from pathlib import Path

from sprayerd.export.job_time_series import MESSAGE_TYPES
from sprayerd.recording.codec import encode_message
from sprayerd.recording.mcap_writer import McapWriter
from sprayerd.recording.messages import GapRecord
from sprayerd.recording.reader import RecordingReader

MAX_BUFFERED_BYTES = 4_000_000


def write_extract(recording: RecordingReader, path: Path) -> None:
    """The original's damage becomes gaps. The copy cannot be replayed."""
    run_start, descriptor = recording.run_start, os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
    with closing(McapWriter(descriptor, run_start, encode_message(recording.job), is_durable=False)) as writer:
        for _, message_type, message in recording.read_raw_messages(*MESSAGE_TYPES):
            writer.write_encoded(
                message_type, bytes(message.data), recording.to_daemon_s(message.log_ns), message.sequence
            )
            if writer.pending_bytes > MAX_BUFFERED_BYTES:
                writer.flush()
        for from_s, to_s in recording.damaged_intervals_s:
            writer.write_message(GapRecord(from_s, to_s), to_s)
