"""The options of `sprayerd train`. Importable without torch."""

import re
from dataclasses import dataclass
from pathlib import Path

from sprayerd.config.detector import MAX_CELLS_PER_SIDE
from sprayerd.errors import SprayerError


@dataclass(frozen=True)
class TrainingSettings:
    data_path: Path
    output_path: Path
    step_count: int | None = None  # None: the method's default
    seed: int = 0
    m_per_px: float | None = None  # ground sample distance of the images
    spray: tuple[str, ...] = ()  # with `protect`, overrides the roles inferred from the classes' names
    protect: tuple[str, ...] = ()
    pretrained: bool = True
    attribution: str = ""  # stored as `ModelInfo.training_data`
    fallow: bool = False  # dense: merge all classes into one that is sprayed
    unlabelled_path: Path | None = None  # dense: a directory of images for the teachers to label
    paper: bool = False  # use the published architecture and hyperparameters
    backbone: str | None = None
    batch: int | None = None
    bits: int | None = None  # hash
    grid: tuple[int, int] | None = None  # tiles: rows, columns
    cell_by_cell: bool = False  # tiles
    fit_anchors: bool = True  # boxes
    dual_nms: bool = True  # boxes


def parse_grid(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"([1-9]\d{0,5})\s*[xX×]\s*([1-9]\d{0,5})", text.strip())
    if not match or max(map(int, match.groups())) > MAX_CELLS_PER_SIDE:
        raise SprayerError(
            f"--grid takes rows and columns, each from 1 to {MAX_CELLS_PER_SIDE}, as in 5x8; not {text!r}"
        )
    return int(match[1]), int(match[2])
