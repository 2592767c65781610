"""Decides from a replayed video whether the model and the rig suit that field."""

from collections import Counter, defaultdict
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Literal

from sprayerd.core.controller import Controller
from sprayerd.core.events import Event, Observation
from sprayerd.core.faults import Fault
from sprayerd.core.novelty_monitor import MAX_FAMILIAR_NOVELTY
from sprayerd.detectors.rows.classifier import RowClassifier
from sprayerd.detectors.rows.ground_grid import GroundGrid
from sprayerd.replay.spray_outcome import SprayOutcomeObserver

MIN_LENGTH_M = 3.0
MAX_MISSED_FRACTION, MAX_SPRAYED_FRACTION = 0.3, 0.9
MAX_FRAME_FRACTION = 0.5  # of the frames, that may show a condition
MAX_CROP_WETTED_PCT, MAX_WEEDS_LEFT_PCT = 10.0, 30.0
NOZZLE_REMEDY = "Use narrower nozzle bands, or a selective product."


@dataclass(frozen=True)
class Verdict:
    """Weeds and crop are those that the model detected: a weed that it overlooks is in no count."""

    result: Literal["passed", "unfit", "inconclusive"]
    reasons: list[str]  # each with its remedy; empty if it passed
    weed_count: int
    weeds_left_pct: float | None  # None if no weed was detected
    crop_wetted_pct: float | None  # None if no crop was detected


class VerdictObserver(SprayOutcomeObserver):
    def __init__(self) -> None:
        super().__init__()
        self._frame_counts = Counter[str]()
        self._was_unfamiliar = False
        self._row_classifiers = defaultdict[int, RowClassifier](RowClassifier)
        self._get_camera_grid = lru_cache(GroundGrid.from_camera)

    def on_step(self, event: Event, controller: Controller) -> None:
        super().on_step(event, controller)
        if not isinstance(event, Observation) or event.image_quality != "clear":
            return
        detection = event.detection
        is_unfamiliar = (detection.novelty or 0) > MAX_FAMILIAR_NOVELTY
        self._frame_counts.update(all=1, without_rows=detection.has_no_rows, unfamiliar=is_unfamiliar)
        self._was_unfamiliar |= controller.faults.is_active(Fault.UNFAMILIAR_FIELD, event.camera)
        if detection.protect is None:
            camera = replace(controller.rig.cameras[event.camera], size_px=event.size_px)
            travel_m = controller.odometry.motion.predict_travel_m(event.exposure_s)
            grid = self._get_camera_grid(camera, detection.target.shape)
            result = self._row_classifiers[event.camera].classify_plants(detection.target, grid, travel_m)
            self._frame_counts.update(targets_in_rows=not result.has_no_rows)

    def compute_verdict(self, controller: Controller) -> Verdict:
        outcome = self.outcome
        metrics = outcome.weed_count, outcome.weeds_left_pct, outcome.crop_wetted_pct
        if reasons := self._list_model_problems():
            return Verdict("unfit", reasons, *metrics)
        if reasons := _list_video_problems(controller):
            return Verdict("inconclusive", reasons, *metrics)
        reasons = self._list_spray_problems(controller)
        return Verdict("unfit" if reasons else "passed", reasons, *metrics)

    def _list_model_problems(self) -> list[str]:
        messages = {
            "unfamiliar": "{} of the frames are unlike the model's training images, so its detections are unreliable. "
            "Make a model with `sprayerd learn`, or use `--model rows` in a row crop.",
            "without_rows": "No crop rows were found in {} of the frames. "
            "Film along the rows, or make a model with `sprayerd learn`.",
            "targets_in_rows": "In {} of the frames the sprayed plants stand in rows, so they are probably a crop. "
            "Use `--model rows`, or make a model with `sprayerd learn`.",
        }
        fractions = {name: self._frame_counts[name] / max(1, self._frame_counts["all"]) for name in messages}
        # A short video may end before the fault is raised, so the frames count too.
        return [
            messages[name].format(f"{fraction:.0%}")
            for name, fraction in fractions.items()
            if fraction > MAX_FRAME_FRACTION or (name == "unfamiliar" and self._was_unfamiliar)
        ]

    def _list_spray_problems(self, controller: Controller) -> list[str]:
        if controller.mode == "broadcast":
            return []
        totals, reasons = controller.coverage.totals, []
        if totals.sprayed_m2 > MAX_SPRAYED_FRACTION * totals.covered_m2:
            reasons.append("Nearly all the ground is sprayed. Check that the model suits what is growing.")
        is_selective = controller.rig.rules.crop_protection == "off"
        if (self.outcome.crop_wetted_pct or 0) > MAX_CROP_WETTED_PCT and not is_selective:
            reasons.append(f"Over {MAX_CROP_WETTED_PCT:g}% of the crop is wetted. {NOZZLE_REMEDY}")
        if (self.outcome.weeds_left_pct or 0) > MAX_WEEDS_LEFT_PCT:
            remedy = (
                "Slow down, or mount the camera further ahead."
                if totals.late_m2 > totals.withheld_m2
                else NOZZLE_REMEDY
            )
            reasons.append(f"Over {MAX_WEEDS_LEFT_PCT:g}% of the weeds seen are left. {remedy}")
        return reasons


def _list_video_problems(controller: Controller) -> list[str]:
    totals = controller.coverage.totals
    area_m2 = totals.covered_m2 - totals.lead_in_m2
    length_m = area_m2 / controller.coverage.classifier.strips.widths_m.sum()
    if length_m < MIN_LENGTH_M:
        return [
            f"The nozzles crossed only {length_m:.1f} m of the ground in view. "
            "Film 15 m or more, looking down, with the top of the image forward."
        ]
    missed_m2 = totals.unseen_m2 + totals.faulted_m2 + totals.too_slow_m2
    if missed_m2 > MAX_MISSED_FRACTION * area_m2:
        return [f"{missed_m2 / area_m2:.0%} of the ground was unseen or under a fault. The log gives the causes."]
    if totals.unmeasured_s > MAX_MISSED_FRACTION * controller.now_s:
        return [f"There was no speed for {totals.unmeasured_s:.0f} of {controller.now_s:.0f} s. Film in good light."]
    return []
