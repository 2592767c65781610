"""The frames between the host and the valve board. deploy/firmware/valves.c implements the board's side."""

import struct
import zlib
from collections.abc import Iterable
from enum import IntEnum
from typing import NamedTuple

VERSION = 1
BAUD = 250_000
TICKS_PER_S = 250_000
MAX_EDGES = 32  # in one frame

END, ESC, ESCAPED_END, ESCAPED_ESC = b"\xc0", b"\xdb", b"\xdb\xdc", b"\xdb\xdd"  # SLIP, RFC 1055
MAX_FRAME_BYTES = 256
_HEADER = struct.Struct("<BBBI")
_EDGE = struct.Struct("<HB")
_STATUS = struct.Struct("<BBBBIHHI")
_SENSORS = struct.Struct("<HH")  # follows the status, except from the firmware of 0.1.0


class BoardOpcode(IntEnum):
    STOP = 1  # close every valve
    START = 2  # close every valve, and accept the EDGES frames that follow in sequence
    EDGES = 3


class BoardStatus(NamedTuple):
    version: int
    valve_count: int
    sequence: int  # of the last valid frame
    flags: int
    ticks: int
    wheel_pulse_count: int
    wheel_ticks: int  # the low 16 bits, at the last pulse
    open_mask: int  # read back from the pins
    sensors: tuple[int, ...] = ()  # the flow meter's pulse count and the pressure's ADC value

    @property
    def is_running(self) -> bool:
        return bool(self.flags & 0x80)

    @property
    def is_response(self) -> bool:
        """Whether `ticks` is when frame `sequence` arrived."""
        return bool(self.flags & 0x40)

    def is_contact_closed(self, bit: int) -> bool:
        return bool(self.flags >> bit & 1)


def encode_frame(body: bytes) -> bytes:
    body += zlib.crc32(body).to_bytes(4, "little")
    return END + body.replace(ESC, ESCAPED_ESC).replace(END, ESCAPED_END) + END


def encode_command(
    opcode: BoardOpcode,
    sequence: int,
    *,
    deadline_ticks: int = 0,
    active_low: bool = False,
    alarm: bool = False,
    has_sensors: bool = False,
    edges: Iterable[tuple[int, int, bool]] = (),
) -> bytes:
    """Each edge is (ticks, valve, on)."""
    flags = active_low | alarm << 1 | has_sensors << 2
    header = _HEADER.pack(opcode, sequence & 0xFF, flags, deadline_ticks & 0xFFFFFFFF)
    return encode_frame(header + b"".join(_EDGE.pack(ticks & 0xFFFF, valve | on << 7) for ticks, valve, on in edges))


class BoardStatusReader:
    def __init__(self) -> None:
        self._partial_frame = b""

    def feed(self, data: bytes) -> list[BoardStatus]:
        *frames, partial_frame = (self._partial_frame + data).split(END)
        self._partial_frame = partial_frame[-MAX_FRAME_BYTES:]
        statuses = []
        for frame in frames:
            frame = frame.replace(ESCAPED_END, END).replace(ESCAPED_ESC, ESC)
            body, crc = frame[:-4], int.from_bytes(frame[-4:], "little")
            if body and zlib.crc32(body) == crc:
                # Every protocol version begins its status with the version number, so a mismatch can be reported.
                status = BoardStatus(*_STATUS.unpack_from(body.ljust(_STATUS.size, b"\0")))
                if len(body) >= _STATUS.size + _SENSORS.size:
                    status = status._replace(sensors=_SENSORS.unpack_from(body, _STATUS.size))
                statuses.append(status)
        return statuses
