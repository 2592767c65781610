"""The ground-truth dose of simulated pulses."""

from collections.abc import Sequence

import numpy as np

from sprayerd.config.nozzles import NozzlesConfig
from sprayerd.pipeline.pulses import Pulse
from sprayerd.simulation.drive import Drive, Float64Array

STEP_S = 0.001
SAMPLE_SPACING_M = 0.005


def compute_doses_l_ha(drive: Drive, true_config: NozzlesConfig, pulses: Sequence[Pulse]) -> list[Float64Array]:
    """Return each nozzle's dose at 5 mm intervals along its path. The spray is uniform over `pattern_m`."""
    times_s = np.arange(0, drive.duration_s + 0.5, STEP_S)
    open_ms, close_ms, flight_ms = (
        true_config.expand_per_nozzle(lags_ms)
        for lags_ms in (true_config.open_ms, true_config.close_ms, true_config.flight_ms)
    )
    doses_l_ha = []
    for i, (right_m, flow_lpm) in enumerate(
        zip(true_config.right_m, true_config.expand_per_nozzle(true_config.flow_lpm or [0.0]), strict=True)
    ):
        path_m = np.concatenate([[0], np.cumsum(np.hypot(*np.diff(drive.to_field_frame(times_s, 0, right_m))))])
        flow_intervals_s = np.array(
            [
                (pulse.on_s + open_ms[i] / 1000, pulse.off_s + close_ms[i] / 1000)
                for pulse in pulses
                if pulse.nozzle == i + 1
            ]
        )
        flow_intervals_s = np.vstack([[-2, -2], flow_intervals_s.reshape(-1, 2) + flight_ms[i] / 1000])
        cumulative_flow_s = np.cumsum(np.diff(flow_intervals_s))
        cumulative_l = (
            np.interp(times_s, flow_intervals_s.ravel(), np.repeat([0, *cumulative_flow_s], 2)[1:-1]) * flow_lpm / 60
        )
        positions_m = np.arange(0, path_m[-1], SAMPLE_SPACING_M)
        behind_l, ahead_l = (
            np.interp(positions_m + side * true_config.pattern_m, path_m, cumulative_l) for side in (-0.5, 0.5)
        )
        doses_l_ha.append((ahead_l - behind_l) / (true_config.pattern_m * true_config.widths_m[i]) * 10_000)
    return doses_l_ha
