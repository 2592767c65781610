"""The timing step, from the wet stripes that passes over a marker leave.

A distance error shifts a stripe by a constant length, and a lag error by a length proportional to speed. The
opening lag moves the stripe's start, and the closing lag its end.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from sprayerd.cameras.source import Image
from sprayerd.commissioning import drawing
from sprayerd.commissioning.calibration.image_capture import get_camera_config
from sprayerd.commissioning.calibration.least_squares import FloatArray, LeastSquaresFit, solve_least_squares
from sprayerd.commissioning.calibration.result import CalibrationResult, PoorFitError, collapse_uniform_values
from sprayerd.config.editing import Key
from sprayerd.config.rig import build_rig
from sprayerd.config.root import Config
from sprayerd.core.mapping.footprint import Footprint
from sprayerd.core.scheduling.nozzle import Nozzle
from sprayerd.errors import SprayerError

MAX_PASSES = 40
MIN_SPEED_MPS, MAX_SPEED_MPS = 0.2, 20.0
MIN_SPEED_RATIO = 1.5
STRIPE_END_SIGMA_M = 0.002  # lower bound on the measurement error
MARKER_LENGTH_SIGMA_M = 0.004  # error of each half of the marker's length, as detected by the camera
UNKNOWN_MARGIN_SIGMA_M = 0.03  # the daemon widens its margins for a noisy speed; --pass does not record that
EXTENSION_RANGE_M = (-0.03, 0.1)
MAX_RESIDUAL_STD_M = 0.012
MAX_DISTANCE_ERROR_M, MAX_LAG_ERROR_S = 0.5, 0.6


class TimingPass(NamedTuple):
    """`start_m` and `end_m` are from the marker's centre, positive in the direction of travel."""

    speed_mps: float
    start_m: float
    end_m: float
    margin_m: float | None = None  # the daemon's effective margin; None means the configured one


def calibrate_timing(
    config: Config,
    camera_index: int,
    passes: Sequence[TimingPass],
    marker_m: float,
    selected_nozzles: Sequence[int] = (),
    *,
    for_all: bool = False,
) -> CalibrationResult:
    """Correct `selected_nozzles` if given; otherwise the camera and the nozzles that it covers, or all of both."""
    get_camera_config(config, camera_index)
    rig = build_rig(config)
    camera_lanes = (
        Footprint(rig.cameras[camera_index], rig.nozzles).lanes.tolist() if len(rig.cameras) > 1 and not for_all else []
    )
    nozzles = list(selected_nozzles or camera_lanes or range(len(rig.nozzles)))
    _check_passes(passes)
    speeds_mps = np.array([timing_pass.speed_mps for timing_pass in passes])
    half_lengths_m = np.array(
        [
            _compute_half_length_m(timing_pass, marker_m, rig.rules.margin_along_m, rig.nozzles[nozzles[0]])
            for timing_pass in passes
        ]
    )
    offsets_m = np.array(
        [
            [timing_pass.start_m for timing_pass in passes] + half_lengths_m,
            [timing_pass.end_m for timing_pass in passes] - half_lengths_m,
        ]
    )
    extension_sigma_m = (
        UNKNOWN_MARGIN_SIGMA_M if any(timing_pass.margin_m is None for timing_pass in passes) else MARKER_LENGTH_SIGMA_M
    )

    def compute_residuals_m(values: FloatArray) -> FloatArray:
        return np.append(
            _predict_offsets_m(values, speeds_mps) - offsets_m, values[3] * STRIPE_END_SIGMA_M / extension_sigma_m
        )

    fit = solve_least_squares(compute_residuals_m, np.zeros(4))
    distance_m, open_lag_s, close_lag_s, extension_m = fit.values
    plot = _draw_chart(speeds_mps, offsets_m, fit)
    if fit.residual_std > MAX_RESIDUAL_STD_M or not EXTENSION_RANGE_M[0] < extension_m < EXTENSION_RANGE_M[1]:
        reason = (
            f"disagree by {1000 * fit.residual_std:.0f} mm"
            if fit.residual_std > MAX_RESIDUAL_STD_M
            else "do not fit the marker"
        )
        raise PoorFitError(
            f"the stripes {reason}. Check the marker's length and the signs (a stripe that starts before the "
            "marker's middle is negative), and hold a steady speed from well before the marker",
            plot,
        )
    if abs(distance_m) > MAX_DISTANCE_ERROR_M or max(abs(open_lag_s), abs(close_lag_s)) > MAX_LAG_ERROR_S:
        raise PoorFitError(
            f"the correction exceeds {MAX_DISTANCE_ERROR_M} m or {MAX_LAG_ERROR_S} s; calibrate camera and speed first",
            plot,
        )
    changes = _build_lag_changes(config, nozzles, 1000 * open_lag_s, 1000 * close_lag_s, plot)
    if selected_nozzles:
        ahead_m = np.array(config.nozzles.expand_per_nozzle(config.nozzles.ahead_m))
        ahead_m[nozzles] += distance_m
        changes["nozzles", 0, "ahead_m"] = collapse_uniform_values(ahead_m.tolist(), 4)
    else:
        for index in range(len(config.camera)) if for_all else [camera_index]:
            changes["camera", index, "ahead_m"] = round(config.camera[index].ahead_m - float(distance_m), 4)
    max_speed_mps = speeds_mps.max()
    gradient = np.array([1, max_speed_mps / 2, max_speed_mps / 2, 0])
    start_text, stop_text = (_format_signed(1000 * lag_s, "ms late", "ms early") for lag_s in (open_lag_s, close_lag_s))
    return CalibrationResult(
        f"Spray landed {_format_signed(1000 * distance_m, 'mm too far on', 'mm short')} at any speed, "
        f"started {start_text} and stopped {stop_text}",
        2000 * max(fit.residual_std, STRIPE_END_SIGMA_M) * math.sqrt(gradient @ fit.unit_covariance @ gradient),
        changes,
        plot,
        [f"The error is for {3.6 * max_speed_mps:.1f} km/h. Drive new passes before you run this step again."],
    )


def _check_passes(passes: Sequence[TimingPass]) -> None:
    if not 2 <= len(passes) <= MAX_PASSES:
        raise SprayerError(f"timing needs 2 to {MAX_PASSES} passes, slow and fast, got {len(passes)}")
    for number, timing_pass in enumerate(passes, 1):
        if not MIN_SPEED_MPS <= timing_pass.speed_mps <= MAX_SPEED_MPS:
            raise SprayerError(
                f"pass {number} is at {3.6 * timing_pass.speed_mps:g} km/h, which is not a working speed"
            )
        if not -10 < timing_pass.start_m < timing_pass.end_m < 10:
            raise SprayerError(
                f"pass {number} must end after it starts; a position before the marker's middle is negative"
            )
    min_speed_mps, max_speed_mps = min(passes).speed_mps, max(passes).speed_mps
    if max_speed_mps < MIN_SPEED_RATIO * min_speed_mps:
        raise SprayerError(
            f"passes at {3.6 * min_speed_mps:.1f} to {3.6 * max_speed_mps:.1f} km/h cannot separate distance from "
            "delay; make one at least twice as fast as another"
        )


def _compute_half_length_m(timing_pass: TimingPass, marker_m: float, margin_m: float, nozzle: Nozzle) -> float:
    margin_m = margin_m if timing_pass.margin_m is None else timing_pass.margin_m
    return max(marker_m / 2 + margin_m, nozzle.min_flow_s * timing_pass.speed_mps / 2)


def _predict_offsets_m(values: FloatArray, speeds_mps: FloatArray) -> FloatArray:
    """Return the offsets of the stripe starts and ends from their planned positions."""
    distance_m, open_lag_s, close_lag_s, extension_m = values
    return np.array(
        [distance_m - extension_m + open_lag_s * speeds_mps, distance_m + extension_m + close_lag_s * speeds_mps]
    )


def _build_lag_changes(
    config: Config, nozzles: list[int], opening_ms: float, closing_ms: float, plot: Image
) -> dict[Key, Any]:
    """Valve lag and flight time are not separable. Attributing the error to the valve favours longer pulses."""
    nozzles_config = config.nozzles
    lags_ms = np.array(
        [
            nozzles_config.expand_per_nozzle(lag_ms)
            for lag_ms in (nozzles_config.open_ms, nozzles_config.close_ms, nozzles_config.flight_ms)
        ],
        float,
    )
    lags_ms[:2, nozzles] += [[opening_ms], [closing_ms]]
    deficit_ms = np.minimum(lags_ms[:2].min(axis=0), 0)
    lags_ms += np.array([-deficit_ms, -deficit_ms, deficit_ms])
    lags_ms = np.rint(2 * lags_ms) / 2
    if lags_ms.min() < 0:
        raise PoorFitError(
            f"the spray would have to land {-lags_ms.min():.0f} ms before its command. "
            "Check the speeds, and lower the camera's delay_ms if it has one",
            plot,
        )
    keys = ("open_ms", "close_ms", "flight_ms")[: 3 if deficit_ms.any() else 2]
    return {
        ("nozzles", 0, key): collapse_uniform_values(values.tolist(), 1)
        for key, values in zip(keys, lags_ms, strict=False)
    }


def _format_signed(value: float, positive_suffix: str, negative_suffix: str) -> str:
    return f"{abs(value):.0f} {positive_suffix if value >= 0 else negative_suffix}"


def _draw_chart(speeds_mps: FloatArray, offsets_m: FloatArray, fit: LeastSquaresFit) -> Image:
    speed_range_mps = np.array([0, speeds_mps.max()])
    lines_mm = 1000 * _predict_offsets_m(fit.values, speed_range_mps)
    all_values_mm = [0, *lines_mm.ravel(), *1000 * offsets_m.ravel()]
    chart = drawing.Chart("km/h", 3.6 * speed_range_mps, "mm past the planned position", all_values_mm)
    for row, (label, colour) in enumerate((("stripe's start", drawing.BLUE), ("stripe's end", drawing.ORANGE))):
        chart.plot_line(3.6 * speed_range_mps, lines_mm[row], colour)
        chart.plot_points(3.6 * speeds_mps, 1000 * offsets_m[row], colour)
        chart.add_legend(label, colour)
    return chart.image
