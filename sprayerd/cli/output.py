"""Output that several commands share."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

from sprayerd.core.spray_settings import format_settings
from sprayerd.errors import SprayerError

if TYPE_CHECKING:
    from collections.abc import Callable

    import numpy as np
    from numpy.typing import NDArray

    from sprayerd.api.replay import ReplayResult
    from sprayerd.core.coverage.totals import CoverageClass
    from sprayerd.core.status import Status


def create_image_writer(path: Path) -> Callable[[NDArray[np.uint8]], object]:
    """Validate `path` immediately, before the slow work, and return a function that writes an image to it."""
    import cv2

    if not (cv2.haveImageWriter(str(path)) and path.parent.is_dir()):
        raise SprayerError(f"cannot write an image to {path}; use a .png or .jpg file in an existing directory")
    return lambda image: path.write_bytes(cv2.imencode(path.suffix, image)[1].tobytes())


def print_totals(status: Status, as_json: bool = False, *, show_saving: bool = True) -> None:
    if as_json:
        print(json.dumps(status.to_dict()))
        return
    from sprayerd.core.coverage.totals import INHIBITED_CLASSES, MIN_UNMEASURED_S, MISSED_CLASSES

    totals = status.totals

    def list_areas(labels: dict[CoverageClass, str]) -> list[str]:
        areas_m2 = {label: totals.get_area_m2(coverage_class) for coverage_class, label in labels.items()}
        return [f"{area_m2:.1f} m² {label}" for label, area_m2 in areas_m2.items() if round(area_m2, 1)]

    saved_text = "" if status.saved_pct is None or not show_saving else f", {status.saved_pct:.1f}% saved"
    volume_basis = "commanded" if status.metered_l is None else "measured"
    volume_text = f", {totals.litres:.2f} L {volume_basis}" if totals.litres else ""
    spray_text = f"{totals.sprayed_m2:.1f} m² sprayed in {totals.pulses} pulses"
    print(f"Covered   {totals.covered_m2:.1f} m²: {spray_text}{saved_text}{volume_text}")
    missed_parts = [*list_areas(MISSED_CLASSES), f"{totals.late_sprays} late sprays"]
    if totals.unmeasured_s >= MIN_UNMEASURED_S:
        missed_parts.append(f"and {totals.unmeasured_s:.0f} s of unknown distance")
    print(f"Missed    {totals.missed_m2:.1f} m²: {', '.join(missed_parts)}")
    if inhibited_areas := list_areas(INHIBITED_CLASSES):
        print(f"Held off  {', '.join(inhibited_areas)}")
    print(
        f"Detector  {totals.looks} looks on the {status.provider.upper()}, "
        f"{totals.frames_dropped} frames dropped, {totals.frames_damaged} damaged, "
        f"{totals.lease_lapses} stalls"
    )


def print_replay_result(result: ReplayResult, as_json: bool = False) -> None:
    """A saving is printed only if the verdict, where there is one, is "passed"."""
    if not (verdict := result.verdict):
        print_totals(result.status, as_json)
    elif as_json:
        print(json.dumps(result.status.to_dict() | {"verdict": asdict(verdict)}))
    else:
        print_totals(result.status, show_saving=verdict.result == "passed")
        weeds_text, crop_text = "none seen", "none seen"
        if verdict.weeds_left_pct is not None:
            weeds_text = f"{verdict.weeds_left_pct:.1f}% of the {verdict.weed_count} seen are left unsprayed"
        if verdict.crop_wetted_pct is not None:
            crop_text = f"{verdict.crop_wetted_pct:.1f}% of the crop seen is wetted"
        elif "protect" not in result.status.classes.values():
            crop_text = "not measured, as the model has no crop class"
        print(f"Weeds     {weeds_text}\nCrop      {crop_text}")
        reasons = verdict.reasons or ["These figures count only what the model saw: check the video for its mistakes."]
        print(f"Verdict   {verdict.result.upper()}. " + "\n          ".join(reasons))


def print_status(status: Status, as_json: bool = False) -> None:
    if not as_json:
        speed = "no speed" if status.speed_kmh is None else f"{status.speed_kmh:.1f} km/h"
        height = "" if status.boom_height_m is None else f", boom at {status.boom_height_m:.2f} m"
        tank = ", tank level unknown" if status.tank_l else ""
        tank = tank if status.tank_left_l is None else f", {status.tank_left_l:.0f} L in the tank"
        settings = format_settings(status.mode, status.sensitivity, status.min_weed_mm)
        print(f"{status.state.upper():<9} {settings}, {speed}{height}{tank}")
        for fault in status.faults:
            number_text = f" (number {fault.number})" if fault.number else ""
            detail = f": {fault.detail}" if fault.detail else ""
            print(f"Fault     {fault.text}{number_text}{detail}\n          Effect: {fault.effect}. {fault.remedy}")
    print_totals(status, as_json)
