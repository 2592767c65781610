"""Compute the ground-truth wetted area of pulses, and score it."""

from collections.abc import Iterable
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from sprayerd.config.nozzles import NozzlesConfig
from sprayerd.pipeline.pulses import Pulse
from sprayerd.simulation.drive import Drive
from sprayerd.simulation.field import BARE_START_M, Field

MIN_HIT_FRACTION = 0.5  # of a weed's area
PATH_STEP_S = 0.02
SUBPIXEL_BITS = 4


class Score(NamedTuple):
    weeds: int
    hit_pct: float
    crop_wetted_pct: float
    bare_wetted_pct: float
    saved_pct: float


def compute_wet_mask(
    field: Field, drive: Drive, true_config: NozzlesConfig, pulses: Iterable[Pulse]
) -> NDArray[np.bool_]:
    """`true_config` describes the actual nozzles, which may differ from the daemon's configuration."""
    wet_mask = np.zeros(field.crop.shape, np.uint8)
    open_ms, close_ms, flight_ms = (
        true_config.expand_per_nozzle(lags_ms)
        for lags_ms in (true_config.open_ms, true_config.close_ms, true_config.flight_ms)
    )
    widths_m, ahead_m = true_config.widths_m, true_config.expand_per_nozzle(true_config.ahead_m)
    for pulse in pulses:
        i = pulse.nozzle - 1
        start_s, end_s = (
            pulse.on_s + (open_ms[i] + flight_ms[i]) / 1000,
            pulse.off_s + (close_ms[i] + flight_ms[i]) / 1000,
        )
        if end_s > start_s:
            times_s = np.linspace(start_s, end_s, 2 + int((end_s - start_s) / PATH_STEP_S))
            # fillPoly includes every pixel that the edge touches, which adds half a pixel per side.
            half_width_m = (widths_m[i] - field.m_per_px) / 2
            right_m = true_config.right_m[i]
            left_px, right_px = (
                field.to_px(
                    *drive.to_field_frame(times_s, *drive.apply_swing(times_s, ahead_m[i], right_m + side_m, right_m))
                )
                for side_m in (-half_width_m, half_width_m)
            )
            outline = np.rint(np.vstack([left_px, right_px[::-1]]) * 2**SUBPIXEL_BITS).astype(np.int32)
            cv2.fillPoly(wet_mask, [outline], (1,), shift=SUBPIXEL_BITS)
    return wet_mask.view(bool)


def compute_weed_hits(field: Field, wet_mask: NDArray[np.bool_]) -> list[bool]:
    return [bool(wet_mask[weed].mean() >= MIN_HIT_FRACTION) for weed in field.weeds]


def compute_bare_mask(field: Field) -> NDArray[np.bool_]:
    bare_mask = ~field.crop
    for weed in field.weeds:
        bare_mask[weed] = False
    return bare_mask


def compute_score(field: Field, wet_mask: NDArray[np.bool_]) -> Score:
    bare_mask = compute_bare_mask(field)
    scored_rows = np.s_[round(BARE_START_M / field.m_per_px) :]
    return Score(
        len(field.weeds),
        _compute_true_pct(np.array(compute_weed_hits(field, wet_mask))),
        _compute_true_pct(wet_mask[field.crop]),
        _compute_true_pct(wet_mask[scored_rows][bare_mask[scored_rows]]),
        100 - _compute_true_pct(wet_mask[scored_rows]),
    )


def _compute_true_pct(flags: NDArray[np.bool_]) -> float:
    return 100 * float(flags.mean()) if flags.size else 0.0
