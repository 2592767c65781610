"""A GNSS receiver that sends NMEA 0183: over a serial port, TCP or UDP, through gpsd, or recorded in a file."""

import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import serial

from sprayerd.config.speed import NmeaConfig
from sprayerd.core.events import SpeedSample
from sprayerd.errors import SprayerError
from sprayerd.speed.network import CHUNK_BYTES, read_tcp, read_udp
from sprayerd.speed.nmea.fixes import FixAssembler
from sprayerd.speed.nmea.sentences import parse_sentence
from sprayerd.speed.source import POLL_INTERVAL_S, Reading, check_recording

MAX_LINE_BYTES = 512
BITS_PER_BYTE = 10
# gpsd forwards a receiver's sentences, and synthesizes them for a binary protocol.
GPSD_HANDSHAKE = b'?WATCH={"enable":true,"nmea":true};\n'


class NmeaReceiver:
    def __init__(self, config: NmeaConfig, priority: int) -> None:
        self._config, self._priority = config, priority
        self.is_recorded = config.path is not None
        self._assembler = FixAssembler(config, priority)  # retains the direction across reconnections
        if config.path:
            check_recording(config.path)
            if not any(isinstance(reading, SpeedSample) for reading in self.generate_readings(0.0)):
                raise SprayerError(
                    f"{config.path} gives no speed; it needs sentences with a time and a fix: "
                    "RMC, GGA, GNS, GLL, PANDA or PAOGI"
                )

    def generate_readings(self, start_s: float) -> Iterator[Reading | None]:
        config = self._config
        if config.path:
            assembler = FixAssembler(config, self._priority, start_s + config.start_s)
            for lines in _split_lines(_read_file(config.path)):
                for sentence in filter(None, map(parse_sentence, lines)):
                    yield from assembler.add_sentence(sentence)
            return
        byte_time_s = BITS_PER_BYTE / config.baud if config.port else 0.0
        for lines in _split_lines(self._read_chunks()):
            now_s = time.monotonic()
            arrival_s = now_s - byte_time_s * sum(map(len, lines))
            for line in lines:
                if live_sentence := parse_sentence(line):
                    yield from self._assembler.add_sentence(live_sentence, now_s, arrival_s)
                arrival_s += byte_time_s * len(line)
            yield None

    def _read_chunks(self) -> Iterator[bytes]:
        config = self._config
        if config.udp:
            return (datagram + b"\n" for datagram in read_udp(config.udp))
        if server := config.tcp or config.gpsd:
            return read_tcp(server, GPSD_HANDSHAKE if config.gpsd else b"")
        return _read_serial(str(config.port), config.baud)


def _split_lines(chunks: Iterator[bytes]) -> Iterator[list[bytes]]:
    """Yield the lines that each chunk completes."""
    partial_line = b""
    for chunk in chunks:
        lines = (partial_line + chunk).splitlines(keepends=True)
        partial_line = lines.pop()[-MAX_LINE_BYTES:] if lines and not lines[-1].endswith((b"\r", b"\n")) else b""
        yield lines
    yield [partial_line]


def _read_file(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        yield from iter(partial(file.read, CHUNK_BYTES), b"")


def _read_serial(port: str, baud: int) -> Iterator[bytes]:
    try:
        with serial.Serial(port, baud, timeout=POLL_INTERVAL_S) as device:
            while True:
                yield device.read(min(max(1, device.in_waiting), CHUNK_BYTES))
    except (OSError, ValueError) as error:
        raise SprayerError(f"cannot read {port}: {error}") from error
