"""The cross-validated estimate of a learned model, and whether the model is fit to spray with."""

from dataclasses import dataclass
from typing import Literal

MIN_HIT_PCT, MAX_CROP_WETTED_PCT = 80, 10
MIN_TAPS_PER_CLASS, MIN_TAPPED_IMAGES = 8, 3


@dataclass(frozen=True)
class LearningResult:
    model: str
    verdict: Literal["fit", "unfit", "too_few_taps"]
    crop_taps: int
    weed_taps: int
    undetected_taps: int  # crop and weed taps where the plant detector finds no plant
    hit_pct: float | None = None
    crop_wetted_pct: float | None = None

    @property
    def text(self) -> str:
        if self.hit_pct is None or self.crop_wetted_pct is None:
            sentences = [
                f"Too few taps for an estimate ({self.crop_taps} crop, {self.weed_taps} weed), so do not spray with "
                f"this model. Tap at least {MIN_TAPS_PER_CLASS} plants of each class, each class in at least "
                f"{MIN_TAPPED_IMAGES} images."
            ]
        else:
            sentences = [
                f"Estimate: {self.hit_pct:.0f}% of weeds hit and {self.crop_wetted_pct:.0f}% of the crop wetted, "
                "with nozzles 4 cm apart.",
                "Fit for a trial with water."
                if self.verdict == "fit"
                else f"Unfit: it must hit {MIN_HIT_PCT}% and wet at most {MAX_CROP_WETTED_PCT}%. "
                "Tap more of the plants that it gets wrong.",
            ]
        if self.undetected_taps:
            sentences.append(f"No plant is detected at {self.undetected_taps} of the taps.")
        return " ".join(sentences)
