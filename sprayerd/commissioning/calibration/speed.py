"""The speed step: a source's scale from a measured run, and its lag against visual odometry."""

import math
from collections import defaultdict
from typing import Any

import numpy as np

from sprayerd.cameras.source import Image
from sprayerd.commissioning import drawing
from sprayerd.commissioning.calibration.least_squares import FloatArray, solve_least_squares
from sprayerd.commissioning.calibration.result import CalibrationResult, PoorFitError
from sprayerd.config.editing import Key
from sprayerd.config.root import Config
from sprayerd.config.speed import MeasuredConfig
from sprayerd.core.controller import Controller
from sprayerd.core.events import Event, SpeedSample
from sprayerd.errors import SprayerError
from sprayerd.pipeline.observer import Observer

MIN_RUN_M, MAX_RUN_M = 10.0, 5000.0
STOP_POSITION_SIGMA_M = 0.05  # accuracy of stopping on a mark
MAX_SCALE_CORRECTION = 0.3
MAX_SOURCE_GAP_S = 2.5
MAX_STANDSTILL_MPS = 0.2
MAX_SAMPLES = 200_000
CANDIDATE_LAGS_S = np.arange(-1.0, 2.0, 0.02)
SMOOTHING_S = 0.05  # half-width of the moving average of the camera speed
MAX_CAMERA_GAP_S = 0.25
MIN_SAMPLES = 20
MIN_SPEED_CHANGE_MPS = 0.5
MAX_LAG_SIGMA_S = 0.015
MAX_RESIDUAL_STD_MPS = 0.25
TYPICAL_ACCEL_MPS2 = 1.0


class SpeedSampleCollector(Observer):
    """Collects the samples of every source, including those that the core does not use."""

    def __init__(self) -> None:
        self._samples: defaultdict[int, list[tuple[float, float]]] = defaultdict(list)

    def on_step(self, event: Event, core: Controller) -> None:
        if isinstance(event, SpeedSample) and len(self._samples[event.source]) < MAX_SAMPLES:
            self._samples[event.source].append((event.measured_s, event.speed_mps))

    def get_trace(self, source_index: int, start_s: float = -math.inf) -> FloatArray:
        """Return a 2 × n array of times and speeds."""
        return (
            np.array(sorted(sample for sample in self._samples[source_index] if sample[0] >= start_s)).reshape(-1, 2).T
        )


def get_speed_config(config: Config, source_index: int) -> MeasuredConfig:
    if not 0 <= source_index < len(config.speed):
        raise SprayerError(f"there is no speed source {source_index + 1}; {config.path} has {len(config.speed)}")
    speed_config = config.speed[source_index]
    if not isinstance(speed_config, MeasuredConfig):
        raise SprayerError('a "fixed" speed is not a sensor, so it has no scale or lag to calibrate')
    return speed_config


def calibrate_scale_from_distances(
    config: Config, source_index: int, measured_m: float, reported_m: float
) -> CalibrationResult:
    chart = drawing.Chart("metres", [0, measured_m, reported_m], "", [0, 3])
    for row, label, length_m, colour in (
        (2, "tape", measured_m, drawing.BLUE),
        (1, "source", reported_m, drawing.ORANGE),
    ):
        chart.plot_line([0, length_m], [row, row], colour, 12)
        chart.add_legend(label, colour)
    changes: dict[Key, Any] = {}
    summary, error_m = _calibrate_scale(config, source_index, measured_m, reported_m, changes, chart.image)
    return CalibrationResult(summary, 1000 * error_m, changes, chart.image)


def calibrate_speed_from_run(
    config: Config,
    source_index: int,
    source_trace: FloatArray,
    camera_trace: FloatArray | None,
    measured_m: float | None,
) -> CalibrationResult:
    """`source_trace` is from the speed source and `camera_trace` from the first camera, over the same run."""
    if source_trace.shape[1] < 2 or np.diff(source_trace[0]).max() > MAX_SOURCE_GAP_S:
        raise SprayerError(f"the speed source has a sample gap over {MAX_SOURCE_GAP_S} s; run `sprayerd doctor`")
    traces = {"source": source_trace} | (
        {"camera": camera_trace} if camera_trace is not None and camera_trace.size else {}
    )
    plot, changes, notes, results = _draw_chart(traces), dict[Key, Any](), [], []
    if measured_m is not None:
        if np.abs(source_trace[1, [0, -1]]).max() > MAX_STANDSTILL_MPS:
            raise PoorFitError("the run must start and end at a standstill, one on each mark", plot)
        results.append(
            _calibrate_scale(
                config, source_index, measured_m, float(_integrate_distance_m(source_trace)[-1]), changes, plot
            )
        )
    if camera_trace is not None:
        try:
            results.append(_calibrate_lag(config, source_index, source_trace, camera_trace, changes))
        except SprayerError as error:
            if measured_m is None:
                raise PoorFitError(str(error), plot) from error
            notes.append(f"The lag was not measured: {error}.")
    summaries, errors_m = zip(*results, strict=True)
    return CalibrationResult(". ".join(summaries), 1000 * math.hypot(*errors_m), changes, plot, notes)


def check_run_length(measured_m: float) -> None:
    if not MIN_RUN_M <= measured_m <= MAX_RUN_M:
        raise SprayerError(f"--measured-m must be {MIN_RUN_M:g} to {MAX_RUN_M:g} (ideally 50), got {measured_m:g}")


def _calibrate_scale(
    config: Config, source_index: int, measured_m: float, reported_m: float, changes: dict[Key, Any], plot: Image
) -> tuple[str, float]:
    if not abs(reported_m / measured_m - 1) <= MAX_SCALE_CORRECTION:
        raise PoorFitError(
            f"the source counted {reported_m:.1f} m over {measured_m:g} m, a scale error over "
            f"{MAX_SCALE_CORRECTION:.0%}; check the run's length and the source's settings",
            plot,
        )
    changes["speed", source_index, "scale"] = round(
        get_speed_config(config, source_index).scale * measured_m / reported_m, 4
    )
    summary = f"The source counted {reported_m:.2f} m over {measured_m:g} m"
    return summary, 2 * STOP_POSITION_SIGMA_M / measured_m * _get_max_camera_distance_m(config)


def _calibrate_lag(
    config: Config, source_index: int, source_trace: FloatArray, camera_trace: FloatArray, changes: dict[Key, Any]
) -> tuple[str, float]:
    lag_s, sigma_s = fit_lag(source_trace, camera_trace)
    lag_ms = get_speed_config(config, source_index).lag_ms + 1000 * lag_s
    changes["speed", source_index, "lag_ms"] = round(lag_ms)
    # When accelerating from rest, the position error is the lag times the speed gained from camera to nozzles.
    speed_gain_mps = math.sqrt(2 * TYPICAL_ACCEL_MPS2 * _get_max_camera_distance_m(config))
    return f"The source lags the camera by {lag_ms:.0f} ms (±{2000 * sigma_s:.0f})", 2 * sigma_s * speed_gain_mps


def fit_lag(source_trace: FloatArray, camera_trace: FloatArray) -> tuple[float, float]:
    """Return the lag of `source_trace` behind `camera_trace` in seconds, regardless of scale, and its sigma."""
    tracking_error = SprayerError("the camera could not track the ground; drive over soil or grass, in even light")
    if camera_trace.shape[1] < MIN_SAMPLES:
        raise tracking_error
    distance_m = _integrate_distance_m(camera_trace)

    def interpolate_camera_mps(times_s: FloatArray) -> FloatArray:
        start_m, end_m = (
            np.interp(times_s + offset_s, camera_trace[0], distance_m) for offset_s in (-SMOOTHING_S, SMOOTHING_S)
        )
        return np.abs(end_m - start_m) / (2 * SMOOTHING_S)  # many sources are unsigned

    def select_overlap(lag_s: float) -> FloatArray:
        gaps_s = np.diff(camera_trace[0], prepend=-np.inf, append=np.inf)
        gap_indices = np.searchsorted(
            camera_trace[0], source_trace[0] - lag_s + 2 * SMOOTHING_S * np.array([[-1], [0], [1]])
        )
        return source_trace[:, (gaps_s[gap_indices] <= MAX_CAMERA_GAP_S).all(axis=0)]

    def compute_residual_variance(lag_s: float) -> float:
        times_s, speeds_mps = select_overlap(lag_s)
        if len(times_s) < MIN_SAMPLES:
            return math.inf
        camera_mps = interpolate_camera_mps(times_s - lag_s)
        return float(np.var(np.abs(speeds_mps) - camera_mps * np.abs(speeds_mps).sum() / (camera_mps.sum() + 1e-9)))

    initial_lag_s = min(CANDIDATE_LAGS_S, key=compute_residual_variance)
    times_s, speeds_mps = select_overlap(initial_lag_s)
    if len(times_s) < MIN_SAMPLES:
        raise tracking_error
    fit = solve_least_squares(
        lambda values: values[1] * interpolate_camera_mps(times_s - values[0]) - np.abs(speeds_mps), [initial_lag_s, 1]
    )
    if fit.residual_std > MAX_RESIDUAL_STD_MPS or abs(fit.values[1] - 1) > 2 * MAX_SCALE_CORRECTION:
        raise SprayerError(
            f"the camera and source speeds disagree: residual {fit.residual_std:.2f} m/s (limit "
            f"{MAX_RESIDUAL_STD_MPS}), scale {fit.values[1]:.2f}; calibrate the camera first"
        )
    # A receiver filters its speeds, so the residuals are autocorrelated; inflate the sigma accordingly.
    autocorrelation = np.clip(fit.residuals[1:] @ fit.residuals[:-1] / max(fit.cost, 1e-12), 0, 0.9)
    sigma_s = float(fit.compute_sigmas()[0] * math.sqrt((1 + autocorrelation) / (1 - autocorrelation)))
    if np.ptp(interpolate_camera_mps(times_s - fit.values[0])) < MIN_SPEED_CHANGE_MPS or not sigma_s <= MAX_LAG_SIGMA_S:
        raise SprayerError("the speed changed too little to show a lag; speed up and slow down briskly, three times")
    return float(fit.values[0]), sigma_s


def _integrate_distance_m(trace: FloatArray) -> FloatArray:
    return np.append(0, np.cumsum(np.diff(trace[0]) * (trace[1, 1:] + trace[1, :-1]) / 2))


def _get_max_camera_distance_m(config: Config) -> float:
    return max(abs(camera.ahead_m) for camera in config.camera)


def _draw_chart(traces: dict[str, FloatArray]) -> Image:
    times_s, speeds_mps = np.hstack(list(traces.values()))
    chart = drawing.Chart("seconds", times_s - times_s.min(), "km/h", 3.6 * speeds_mps)
    for (label, trace), colour in zip(traces.items(), (drawing.ORANGE, drawing.BLUE), strict=False):
        chart.plot_line(trace[0] - times_s.min(), 3.6 * trace[1], colour)
        chart.add_legend(label, colour)
    return chart.image
