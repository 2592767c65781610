"""Ground-truth motion of the simulated machine, and a speed source that reports it."""

import math
from collections.abc import Iterator, Sequence
from itertools import count
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from sprayerd.core.events import SpeedSample

Knots = Sequence[tuple[float, float]]  # (time in seconds, value) pairs, interpolated linearly
Float64Array = NDArray[np.float64]

STEP_S = 0.001
SAMPLE_INTERVAL_S = 0.1


class BoomSwing(NamedTuple):
    """Typical peaks of the boom's motion on its suspension. The default is a rigid boom."""

    heave_m: float = 0.0
    pitch_deg: float = 0.0
    roll_deg: float = 0.0
    whip_deg: float = 0.0  # about the boom's centre
    flex_m: float = 0.0  # fore and aft, of the centre frame and of each wing, independently
    seed: int = 0


ROUGH_SWING = BoomSwing(heave_m=0.06, pitch_deg=1.0, roll_deg=0.7, whip_deg=0.7, flex_m=0.03)
SWING_FREQUENCIES_HZ = np.array([0.9, 1.4, 0.6, 0.7, 0.8, 0.8, 0.8])
WAVE_COUNT = 4
HINGES_M = (-0.7, 0.7)  # between the centre frame and the wings


class Drive:
    """The boom's centre starts at the field's origin, heading along it. A positive yaw rate turns right."""

    def __init__(
        self,
        speeds_mps: Knots,
        duration_s: float,
        yaw_rates_dps: Knots = ((0, 0),),
        behind_axle_m: float = 0,
        swing: BoomSwing | None = None,
    ) -> None:
        self.duration_s, self._behind_axle_m = duration_s, behind_axle_m
        self.swing, rng = swing or BoomSwing(), np.random.default_rng(swing.seed if swing else 0)
        wave_shape = len(SWING_FREQUENCIES_HZ), WAVE_COUNT
        self._wave_rates_rps = 2 * np.pi * SWING_FREQUENCIES_HZ[:, None] * rng.uniform(0.6, 1.4, wave_shape)
        self._wave_phases_rad = rng.uniform(0, 2 * np.pi, wave_shape)
        self._times_s = np.arange(0, duration_s + 1, STEP_S)
        self._speed_mps = np.interp(self._times_s, *np.transpose(speeds_mps))
        self._yaw_rate_rps = np.radians(np.interp(self._times_s, *np.transpose(yaw_rates_dps)))
        self._heading_rad = _integrate_rates(self._yaw_rate_rps)
        self._axle_ahead_m = behind_axle_m + _integrate_rates(self._speed_mps * np.cos(self._heading_rad))
        self._axle_right_m = _integrate_rates(self._speed_mps * np.sin(self._heading_rad))

    @classmethod
    def from_length(cls, length_m: float, speeds_mps: Knots, swing: BoomSwing | None = None) -> Drive:
        """Drive straight for `length_m`. The speed is constant after the last knot of `speeds_mps`."""
        longer_drive = cls(speeds_mps, speeds_mps[-1][0] + length_m / speeds_mps[-1][1])
        return cls(speeds_mps, float(np.argmax(longer_drive._axle_ahead_m >= length_m)) * STEP_S, swing=swing)

    def get_speed_mps(self, at_s: float) -> float:
        return float(np.interp(at_s, self._times_s, self._speed_mps))

    def get_yaw_rate_rps(self, at_s: float) -> float:
        return float(np.interp(at_s, self._times_s, self._yaw_rate_rps))

    def compute_swing(self, at_s: ArrayLike) -> Float64Array:
        """Return the heave, pitch, roll, whip, and the flex of the three parts, along a new first axis."""
        angles_rad = np.multiply.outer(np.asarray(at_s, float), self._wave_rates_rps) + self._wave_phases_rad
        peaks = np.array([*self.swing[:4], *[self.swing.flex_m] * 3])
        return np.asarray(np.moveaxis(np.sin(angles_rad).sum(axis=-1) * peaks / math.sqrt(WAVE_COUNT), -1, 0))

    def apply_swing(
        self, at_s: ArrayLike, ahead_m: ArrayLike, right_m: ArrayLike, mount_right_m: float
    ) -> tuple[Float64Array, Float64Array]:
        """Return the machine-frame position of points fixed to the swinging boom at `mount_right_m`."""
        whip_deg, *flex_m = self.compute_swing(at_s)[3:]
        points = (np.asarray(ahead_m) + 1j * np.asarray(right_m)) * np.exp(1j * np.radians(whip_deg))
        return points.real + flex_m[np.searchsorted(HINGES_M, mount_right_m)], points.imag

    def to_field_frame(
        self, at_s: ArrayLike, ahead_m: ArrayLike, right_m: ArrayLike
    ) -> tuple[Float64Array, Float64Array]:
        """Transform points from the machine frame (origin at the boom's centre) to the field frame at `at_s`."""
        heading_rad, axle_ahead_m, axle_right_m = (
            np.interp(np.asarray(at_s, float), self._times_s, values)
            for values in (self._heading_rad, self._axle_ahead_m, self._axle_right_m)
        )
        forward_m, lateral_m = np.asarray(ahead_m, float) - self._behind_axle_m, np.asarray(right_m, float)
        cos, sin = np.cos(heading_rad), np.sin(heading_rad)
        return axle_ahead_m + forward_m * cos - lateral_m * sin, axle_right_m + forward_m * sin + lateral_m * cos


class IdealSpeedSource:
    """A noise-free speed source, sampled at 10 Hz."""

    is_recorded = True

    def __init__(self, drive: Drive) -> None:
        self._drive = drive

    def generate_readings(self, start_s: float) -> Iterator[SpeedSample]:
        for sample_index in count():
            time_s = sample_index * SAMPLE_INTERVAL_S
            at_s, speed_mps = start_s + time_s, self._drive.get_speed_mps(time_s)
            yield SpeedSample(
                at_s, at_s, speed_mps, 5 * SAMPLE_INTERVAL_S, yaw_rate_rps=self._drive.get_yaw_rate_rps(time_s)
            )


def build_triangle_speed_profile(slow_mps: float, fast_mps: float, period_s: float, duration_s: float) -> Knots:
    return [
        (i * period_s / 2, fast_mps if i % 2 else slow_mps) for i in range(2 * math.ceil(duration_s / period_s) + 1)
    ]


def _integrate_rates(rates: Float64Array) -> Float64Array:
    return np.concatenate([[0], np.cumsum(rates[1:] + rates[:-1]) * STEP_S / 2])
