"""The sensitivity scale and the minimum weed size. The service process imports this, so it must not load numpy."""

from typing import Literal

from sprayerd.errors import SprayerError

Sensitivity = Literal["low", "medium", "high", 1, 2, 3, 4, 5, 6, 7, 8, 9]

# The minimum target score at levels 1 to 9. Detectors may flatten scores of 80 and less.
SCORE_THRESHOLDS = (216, 194, 170, 148, 128, 111, 96, 89, 83)
NAMED_LEVELS: dict[Sensitivity, int] = {"low": 3, "medium": 5, "high": 7}
MAX_MIN_WEED_MM = 300
# The fields of a "set" command, which are also keys of [spray] and of the status.
SETTING_NAMES = ("mode", "sensitivity", "min_weed_mm")
# Those, and the fields that only the cab sets. Each lasts for the job, and applies to every section of a boom.
JOB_SETTING_NAMES = (*SETTING_NAMES, "rate_l_ha", "blanket_l_ha", "overlap_shutoff")


def get_sensitivity_level(sensitivity: Sensitivity) -> int:
    return NAMED_LEVELS[sensitivity] if isinstance(sensitivity, str) else sensitivity


def get_score_threshold(sensitivity: Sensitivity) -> int:
    return SCORE_THRESHOLDS[get_sensitivity_level(sensitivity) - 1]


def normalize_sensitivity(sensitivity: Sensitivity) -> Sensitivity:
    """Return a level's name if it has one, so that equal sensitivities compare equal."""
    return next((name for name, level in NAMED_LEVELS.items() if level == sensitivity), sensitivity)


def parse_sensitivity(value: object) -> Sensitivity:
    """Accept a name in any letter case, or a level as an integer or as text."""
    choices: list[Sensitivity] = [*NAMED_LEVELS, 1, 2, 3, 4, 5, 6, 7, 8, 9]
    for choice in choices:
        if str(choice) == str(value).lower():
            return normalize_sensitivity(choice)
    raise SprayerError(f"sensitivity must be 1 to 9, low (3), medium (5) or high (7), got {value!r:.40}")


def parse_min_weed_mm(value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value <= MAX_MIN_WEED_MM:
        raise SprayerError(f"min_weed_mm must be 0 to {MAX_MIN_WEED_MM}, got {value!r:.40}")
    return float(value)


def format_settings(mode: str, sensitivity: Sensitivity, min_weed_mm: float) -> str:
    sensitivity_text = f"{sensitivity} sensitivity" if isinstance(sensitivity, str) else f"sensitivity {sensitivity}"
    return f"{mode}, {sensitivity_text}" + (f", weeds from {min_weed_mm:g} mm" if min_weed_mm else "")
