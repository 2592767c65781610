"""The nozzles step: which hose each valve feeds, and where its spray lands across the boom."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from sprayerd.cameras.source import Image
from sprayerd.commissioning import drawing
from sprayerd.commissioning.calibration.image_capture import get_camera_config, get_image_size
from sprayerd.commissioning.calibration.least_squares import FloatArray
from sprayerd.commissioning.calibration.result import CalibrationResult, PoorFitError
from sprayerd.commissioning.calibration.spray_marks import find_spray_marks
from sprayerd.config.editing import Key
from sprayerd.config.rig import build_camera
from sprayerd.config.root import Config
from sprayerd.errors import SprayerError

TAPE_RESOLUTION_MM = 2.0
MAX_CORRECTION_M = 0.5
MIN_SPACING_FRACTION = 0.3  # of the minimum configured spacing; two closer marks come from one nozzle
MIN_STAGGER_M = 0.05


def calibrate_nozzles_from_positions(
    config: Config, pulsed_nozzles: Sequence[int], positions_m: Sequence[float]
) -> CalibrationResult:
    """`positions_m` is the measured offset right of the boom's centre for each of `pulsed_nozzles`."""
    if len(positions_m) != len(pulsed_nozzles):
        raise SprayerError(f"got {len(positions_m)} positions for {len(pulsed_nozzles)} nozzles; give one per pulse")
    return _build_result(
        config,
        pulsed_nozzles,
        np.array(positions_m),
        TAPE_RESOLUTION_MM,
        _draw_chart(config, pulsed_nozzles, positions_m),
    )


def calibrate_nozzles_from_order(
    config: Config, pulsed_nozzles: Sequence[int], order: Sequence[float]
) -> CalibrationResult:
    """`order` is the number, from 1 at the left, of the nozzle that sprayed at each pulse."""
    _check_order(pulsed_nozzles, order)
    positions_m = [config.nozzles.right_m[int(number) - 1] for number in order]
    return _build_result(
        config, pulsed_nozzles, np.array(positions_m), None, _draw_chart(config, pulsed_nozzles, positions_m)
    )


def calibrate_nozzles_from_image(
    config: Config, camera_index: int, pulsed_nozzles: Sequence[int], image: Image, order: Sequence[float] | None
) -> CalibrationResult:
    """The marks are in one row, or staggered forward in pulse order, which also determines the wiring."""
    camera = build_camera(get_camera_config(config, camera_index), get_image_size(image))
    centres, sizes = find_spray_marks(image, camera)
    overlay, notes = drawing.GroundOverlay(image, camera), []
    for centre, size in zip(centres, sizes, strict=True):
        box = centre + size.real / 2 * np.array([-1, 1, 1, -1, -1]) + 0.5j * size.imag * np.array([-1, -1, 1, 1, -1])
        drawing.draw_polyline(overlay.image, overlay.project_to_px(box), drawing.YELLOW)
    if len(centres) != len(pulsed_nozzles):
        raise PoorFitError(
            f"{len(centres)} whole wet marks are in view, for {len(pulsed_nozzles)} nozzles. They must not touch each "
            "other, a stain or the image edge: roll forward between pulses, or take fewer at a time with --nozzle",
            overlay.image,
        )
    sorted_by_ahead, sorted_by_right = centres[np.argsort(centres.real)], centres[np.argsort(centres.imag)]
    if order is not None:
        _check_order(pulsed_nozzles, order)
        positions = sorted_by_right[np.argsort(np.argsort(order))]
    elif (np.diff(sorted_by_ahead.real) >= MIN_STAGGER_M).all():
        positions = sorted_by_ahead
    else:
        positions = sorted_by_right
        notes.append("The marks are not staggered, so the wiring order was not checked; --order does that.")
    for nozzle, position, size in zip(pulsed_nozzles, positions, sizes, strict=True):
        overlay.draw_label(str(nozzle + 1), position + size.real / 2 + 0.03)
    notes.append("This assumes that the machine reversed straight before the image was captured.")
    return _build_result(config, pulsed_nozzles, positions.imag, 1000 * camera.m_per_px, overlay.image, notes)


def _check_order(pulsed_nozzles: Sequence[int], order: Sequence[float]) -> None:
    if sorted(order) != sorted(nozzle + 1 for nozzle in pulsed_nozzles):
        raise SprayerError(
            f"--order must list each pulsed nozzle once, got {list(order)}. If one did not spray, or sprayed twice, "
            "check its valve's wiring"
        )


def _build_result(
    config: Config,
    pulsed_nozzles: Sequence[int],
    positions_m: FloatArray,
    error_mm: float | None,
    plot: Image,
    notes: Sequence[str] = (),
) -> CalibrationResult:
    nominal_m = np.array(config.nozzles.right_m)
    measured_m = nominal_m.copy()
    measured_m[list(pulsed_nozzles)] = positions_m
    sort_order = np.argsort(measured_m, kind="stable")
    right_m, new_indices = measured_m[sort_order], np.argsort(sort_order)
    corrections_m = right_m - nominal_m
    if not (max_correction_m := np.abs(corrections_m).max()) <= MAX_CORRECTION_M:
        raise PoorFitError(
            f"a mark is {max_correction_m:.2f} m from its configured nozzle. Give metres from the boom's centre, "
            "negative to the left; if that is what these are, correct nozzles.right_m first",
            plot,
        )
    if len(nominal_m) > 1 and (gaps_m := np.diff(right_m)).min() < MIN_SPACING_FRACTION * np.diff(nominal_m).min():
        first_number, second_number = sorted(sort_order[gaps_m.argmin() :][:2] + 1)
        raise PoorFitError(
            f"nozzles {first_number} and {second_number} wet the same spot; measure again, or check their wiring", plot
        )
    changes: dict[Key, Any] = {("nozzles", 0, "right_m"): (right_m.round(4) + 0.0).tolist()}
    crossed_hoses = [
        f"{nozzle + 1} feeds {new_index + 1}" for nozzle, new_index in enumerate(new_indices) if nozzle != new_index
    ]
    if crossed_hoses and not config.valves:
        raise PoorFitError(
            f"hoses are crossed ({', '.join(crossed_hoses)}), and there is no [valves] table to remap them", plot
        )
    for driver_index, driver in enumerate(config.drivers):
        driver_nozzles = [int(new_indices[number - 1]) + 1 for number in driver.nozzles or ()]
        if tuple(driver_nozzles) != driver.nozzles:
            changes["valves", driver_index, "nozzles"] = driver_nozzles
    if crossed_hoses:
        notes = [*notes, "The pulses now come in another order: restore the backup before you correct these values."]
    wiring_note = (
        f"Hoses are crossed, and the file now allows for it: valve {', '.join(crossed_hoses)}. "
        if crossed_hoses
        else ""
    )
    mean_correction_m = np.abs(corrections_m[new_indices[list(pulsed_nozzles)]]).mean()
    return CalibrationResult(
        f"{wiring_note}The marks lie {1000 * mean_correction_m:.0f} mm from their configured positions on average, "
        f"and {1000 * max_correction_m:.0f} mm at most",
        error_mm,
        changes,
        plot,
        notes,
    )


def _draw_chart(config: Config, pulsed_nozzles: Sequence[int], positions_m: Sequence[float]) -> Image:
    numbers, nominal_m = np.array(pulsed_nozzles) + 1, np.array(config.nozzles.right_m)[list(pulsed_nozzles)]
    chart = drawing.Chart(
        "metres right of the boom's centre", [*nominal_m, *positions_m], "nozzle pulsed", [0, *numbers]
    )
    for number, from_m, to_m in zip(numbers, nominal_m, positions_m, strict=True):
        chart.plot_line([from_m, to_m], [number, number], drawing.GREY)
    for label, series_m, colour in (("configured", nominal_m, drawing.ORANGE), ("measured", positions_m, drawing.BLUE)):
        chart.plot_points(series_m, numbers, colour)
        chart.add_legend(label, colour)
    return chart.image
