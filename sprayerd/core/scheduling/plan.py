"""The scheduler's input, a plan, and its output, valve edges."""

from typing import Literal, NamedTuple

from sprayerd.core.scheduling.motion import Motion


class Edge(NamedTuple):
    at_s: float  # on the monotonic clock
    valve: int  # the nozzle index in the core; the channel index in a driver
    on: bool


Mode = Literal["spot", "broadcast", "dual"]  # dual: spots on top of a blanket at a lower rate
# A plan opens no valve for longer than this after the core was last stepped.
LEASE_S = 0.05
# The core is stepped at least this often.
TICK_S = 0.01

Span = tuple[float, float]  # where liquid should land, in metres of one nozzle's travel
Spans = tuple[tuple[Span, ...], ...]  # for each nozzle, in order along the track


class Permits(NamedTuple):
    """Sets contain nozzle indices, from 0."""

    armed: bool = False
    faulted: frozenset[int] = frozenset()
    zoned: frozenset[int] = frozenset()
    section_off: frozenset[int] = frozenset()
    priming: frozenset[int] = frozenset()
    priming_until_s: float = 0.0
    alarm: bool = False
    strict: bool = False  # crop may be just past a span, so a pulse that would overrun it is skipped
    overlapped: frozenset[int] = frozenset()  # over ground that the job has already dosed


class DoseSetting(NamedTuple):
    """Rates as multiples of the minimum allowed dose."""

    rate_ratio: float = 0.0  # 0: the rig's rate
    blanket_ratio: float = 0.0  # 0: no blanket


class Plan(NamedTuple):
    permits: Permits
    motion: Motion  # by the speed source; it decides the interlocks and the dose
    spans: Spans
    lane_motions: tuple[Motion, ...] = ()  # by each nozzle's camera; empty until a camera has been tracked
    dose: DoseSetting = DoseSetting()

    def get_lane_motion(self, index: int) -> Motion:
        """Return the motion whose `travel_m` is the coordinate of `spans[index]`."""
        return self.lane_motions[index] if self.lane_motions else self.motion
