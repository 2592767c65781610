"""Speed from a tractor's ISOBUS or a vehicle's J1939 bus, live or from a log. It never transmits."""

import math
import time
from collections.abc import Iterator

import can

from sprayerd.config.speed import CanConfig
from sprayerd.core.events import SpeedSample
from sprayerd.errors import SprayerError
from sprayerd.speed.can_log import read_can_log
from sprayerd.speed.source import POLL_INTERVAL_S, Sampler, check_recording

ISOBUS_PGNS = {"selected": 61474, "ground": 65097, "wheel": 65096}  # in priority order
VEHICLE_SPEED_PGN = 65265
GEAR_PGN = 61445
PGN_MASK = 0x3FFFF00
MAX_RAW_SPEED = 0xFAFF  # above this are "error" and "not available"
NEUTRAL_GEAR, MAX_GEAR = 125, 250
# Timeout of the preferred message or sender; shorter than the source timeout, so that failover causes no fault.
FAILOVER_TIMEOUT_S = 0.25
DIRECTION_TIMEOUT_S = 1.0
MAX_QUEUE_DELAY_S = 2.0


class CanSpeed:
    def __init__(self, config: CanConfig, priority: int) -> None:
        self._config, self._priority = config, priority
        self.is_recorded = config.path is not None
        if config.path:
            check_recording(config.path)
            if not sum(1 for _ in self.generate_readings(0.0)):  # read it all to detect corruption before the run
                raise SprayerError(
                    f"{config.path} has no {config.source} speed; check speed.source, speed.message and speed.sender"
                )

    def generate_readings(self, start_s: float) -> Iterator[SpeedSample | None]:
        config, decoder = self._config, _CanDecoder(self._config, self._priority)
        if config.path:
            for elapsed_s, frame in read_can_log(config.path):
                at_s = start_s + config.start_s + elapsed_s
                if sample := decoder.decode_frame(frame, at_s, at_s):
                    yield sample
            return
        for received_frame in _read_bus(config, decoder.pgns):
            now_s = time.monotonic()
            # Most adapters timestamp by the wall clock. For any other clock, assume no queue delay.
            queue_delay_s = time.time() - received_frame.timestamp if received_frame else 0.0
            timestamp_s = now_s - (queue_delay_s if 0 <= queue_delay_s < MAX_QUEUE_DELAY_S else 0.0)
            yield None if received_frame is None else decoder.decode_frame(received_frame, now_s, timestamp_s)


class _CanDecoder:
    def __init__(self, config: CanConfig, priority: int) -> None:
        isobus_pgns = [pgn for name, pgn in ISOBUS_PGNS.items() if config.message in ("auto", name)]
        self._speed_pgns = isobus_pgns if config.source == "isobus" else [VEHICLE_SPEED_PGN]
        self.pgns = [*ISOBUS_PGNS.values(), VEHICLE_SPEED_PGN, GEAR_PGN]
        self._sender, self._sampler = config.sender, Sampler(config, priority, "drive")
        self._selected_key, self._selected_s = (0, 0), -math.inf
        self._sign, self._sign_s = 1, -math.inf

    def decode_frame(self, frame: can.Message, at_s: float, timestamp_s: float) -> SpeedSample | None:
        pgn, sender, data = (frame.arbitration_id & PGN_MASK) >> 8, frame.arbitration_id & 0xFF, frame.data
        if pgn not in self.pgns or len(data) < 8 or frame.is_error_frame:
            return None
        raw_speed = int.from_bytes(data[1:3] if pgn == VEHICLE_SPEED_PGN else data[:2], "little")
        is_speed = pgn != GEAR_PGN and raw_speed <= MAX_RAW_SPEED
        frame_sign = None
        if pgn == GEAR_PGN and data[3] <= MAX_GEAR:
            # In neutral the direction is unchanged.
            frame_sign = self._sign if data[3] == NEUTRAL_GEAR else 1 if data[3] > NEUTRAL_GEAR else -1
        elif is_speed and pgn != VEHICLE_SPEED_PGN and data[7] & 3 < 2:
            frame_sign = 1 if data[7] & 3 else -1
        if frame_sign and (raw_speed or pgn == GEAR_PGN):  # a sensor that is not fitted sends all zeros
            self._sign, self._sign_s = frame_sign, at_s
        if not is_speed or pgn not in self._speed_pgns or self._sender not in (None, sender):
            return None
        priority_key = self._speed_pgns.index(pgn), sender
        if priority_key > self._selected_key and at_s - self._selected_s < FAILOVER_TIMEOUT_S:
            return None
        self._selected_key, self._selected_s = priority_key, at_s
        signed = at_s - self._sign_s < DIRECTION_TIMEOUT_S
        speed_mps = raw_speed / 256 / 3.6 if pgn == VEHICLE_SPEED_PGN else raw_speed / 1000
        self._sampler.basis = "ground" if pgn == ISOBUS_PGNS["ground"] else "drive"
        return self._sampler.create_sample(at_s, timestamp_s, speed_mps * (self._sign if signed else 1), signed=signed)


def _read_bus(config: CanConfig, pgns: list[int]) -> Iterator[can.Message | None]:
    filters: can.typechecking.CanFilters = [
        {"can_id": pgn << 8, "can_mask": PGN_MASK, "extended": True} for pgn in pgns
    ]
    try:
        with can.Bus(
            config.channel, config.interface, ignore_config=True, bitrate=config.bitrate, can_filters=filters
        ) as bus:
            while True:
                yield bus.recv(POLL_INTERVAL_S)
    except Exception as error:  # each adapter's library raises different exception types
        raise SprayerError(f"cannot read {config.interface} {config.channel}: {error}") from error
