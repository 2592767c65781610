"""Speed and section switches from AgOpenGPS, as its AgIO sends them to steering and machine modules."""

import math
import time
from collections.abc import Iterator
from itertools import accumulate

from sprayerd.config.speed import AgOpenGpsConfig
from sprayerd.core.events import Sections
from sprayerd.errors import SprayerError
from sprayerd.speed.network import read_udp
from sprayerd.speed.source import MIN_TIMEOUT_S, Reading, Sampler

HEADER = b"\x80\x81\x7f"
STEER_PGN, SECTIONS_PGN = 254, 229
DATA_BYTES = {STEER_PGN: 8, SECTIONS_PGN: 10}
# In free-drive mode AgOpenGPS sends this constant, so this speed needs a cross-check.
FREE_DRIVE_MPS = 80 / 36
CROSS_CHECK_TOLERANCE_MPS = 0.3
CROSS_CHECK_TIMEOUT_S = 0.5


class AgOpenGpsSource:
    is_recorded = False

    def __init__(self, config: AgOpenGpsConfig, priority: int) -> None:
        self._config, self._sampler = config, Sampler(config, priority, "ground")
        end_indices = accumulate(config.sections)
        self._section_nozzles = [
            range(end - count, end) for count, end in zip(config.sections, end_indices, strict=True)
        ]
        self._sent_mask: int | None = None
        self._last_received_s = self._tip_speed_s = self._accepted_s = -math.inf
        self._tip_speed_mps = self._accepted_mps = 0.0

    def generate_readings(self, start_s: float) -> Iterator[Reading | None]:
        """All sections are off while AgOpenGPS is timed out, even if another source supplies the speed."""
        yield from self._update_sections(0, time.monotonic())
        try:
            for datagram in read_udp(self._config.udp):
                now_s = time.monotonic()
                yield from self._parse_datagram(datagram, now_s)
                if now_s - self._last_received_s > (self._config.timeout_s or MIN_TIMEOUT_S):
                    yield from self._update_sections(0, now_s)
                yield None
        except SprayerError:
            yield from self._update_sections(0, time.monotonic())
            raise

    def _parse_datagram(self, datagram: bytes, now_s: float) -> Iterator[Reading]:
        if not datagram.startswith(HEADER) or len(datagram) < 6 or sum(datagram[2:-1]) & 0xFF != datagram[-1]:
            return
        pgn, length, data = datagram[3], datagram[4], datagram[5:-1]
        if not len(data) == length >= DATA_BYTES.get(pgn, math.inf):
            return
        self._last_received_s = now_s
        if pgn == SECTIONS_PGN:
            self._tip_speed_mps, self._tip_speed_s = (data[8] + data[9]) / 20, now_s
            yield from self._update_sections(int.from_bytes(data[:8], "little"), now_s)
            return
        if now_s - self._tip_speed_s > CROSS_CHECK_TIMEOUT_S:  # the message with all 64 sections has priority
            yield from self._update_sections(int.from_bytes(data[6:8], "little"), now_s)
        speed_mps = int.from_bytes(data[:2], "little") / 36
        if speed_mps != FREE_DRIVE_MPS or abs(self._get_reference_mps(now_s) - speed_mps) <= CROSS_CHECK_TOLERANCE_MPS:
            self._accepted_mps, self._accepted_s = speed_mps, now_s
            yield self._sampler.create_sample(now_s, now_s, speed_mps, signed=False)

    def _get_reference_mps(self, now_s: float) -> float:
        """Return the mean boom tip speed or, if this version does not send it, the last accepted speed."""
        if now_s - self._tip_speed_s <= CROSS_CHECK_TIMEOUT_S:
            return self._tip_speed_mps
        return self._accepted_mps if now_s - self._accepted_s <= CROSS_CHECK_TIMEOUT_S else 0.0

    def _update_sections(self, mask: int, now_s: float) -> Iterator[Sections]:
        if self._section_nozzles and mask != self._sent_mask:
            self._sent_mask = mask
            disabled_nozzles = (
                nozzle for bit, nozzles in enumerate(self._section_nozzles) if not mask >> bit & 1 for nozzle in nozzles
            )
            yield Sections(now_s, frozenset(disabled_nozzles))
