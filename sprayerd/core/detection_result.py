"""A detector's output for one frame."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

ScoreMap = NDArray[np.uint8]

# Each detector maps its threshold to this score, so that a sensitivity is equivalent across models.
THRESHOLD_SCORE = 128


class GroundContact(NamedTuple):
    """Where a plant meets the ground, in fractions of the frame's width and height from its top left corner."""

    x: float
    y: float
    is_target: bool
    radius_m: float
    # False if the stem's base is out of view: (x, y) is then any point on the stem, located by the row's distance.
    on_ground: bool = True


@dataclass(frozen=True)
class DetectionResult:
    """All maps have the same shape, at any resolution, and span the whole frame."""

    target: ScoreMap
    protect: ScoreMap | None = None
    valid_mask: NDArray[np.bool_] | None = None  # None: all valid. Invalid pixels count as unseen, never clean.
    contacts: tuple[GroundContact, ...] = ()
    has_no_rows: bool = False  # the detector needs crop rows and has found none
    novelty: float | None = None  # the frame's distance from the model's training images; over 1 is unfamiliar
