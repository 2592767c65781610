"""The [detector] table, and the table of each method within it."""

from typing import Any, ClassVar, Literal

from pydantic import Field, model_validator

from sprayerd.config.registry import Registry
from sprayerd.config.table import Table

MAX_CELLS_PER_SIDE = 128

TieRule = Literal["best_rank", "rank_sum"]


class HashConfig(Table):
    regions: Literal["plants", "lanes"] = "plants"
    shortlist: int = Field(64, ge=1, le=4096)  # gallery entries retrieved by hash code
    voters: int = Field(5, ge=1, le=4096)  # of those, the nearest by their features
    tie_rule: TieRule = "best_rank"
    spray_unknown: bool = False

    @model_validator(mode="after")
    def _check_voters(self) -> HashConfig:
        if self.voters > self.shortlist:
            raise ValueError(f"voters cannot be more than shortlist ({self.shortlist}), got {self.voters}")
        return self


class TilesConfig(Table):
    rows: int | None = Field(None, ge=1, le=MAX_CELLS_PER_SIDE)  # None: as the model was trained
    columns: int | None = Field(None, ge=1, le=MAX_CELLS_PER_SIDE)
    cell_m: float | None = Field(None, ge=0.01, le=10)

    @model_validator(mode="after")
    def _check_grid_keys(self) -> TilesConfig:
        if self.cell_m and (self.rows or self.columns):
            raise ValueError("give either cell_m, or rows and columns")
        return self


class StemsConfig(Table):
    radius_m: float = Field(0.04, ge=0.005, le=0.5)  # of the disc that is protected or sprayed
    rule: Literal["line", "paper"] = "line"  # how the stem is found in a seedling's box
    between: Literal["nothing", "green", "everything"] = "nothing"  # what is sprayed outside the discs


SHIPPED_MODEL_JOBS = {
    "green": "fallow",
    "drawn": None,
    "plants": "fallow",
    "rows": "crop",
    "soy": "crop",
    "turf": "turf",
}


class DetectorConfig(Table):
    """The base of every detector's configuration model."""

    backend: ClassVar[str]

    model: str  # a registered detector, a shipped model's name, or a path relative to the configuration file
    provider: Literal["auto", "tensorrt", "cuda", "cpu"] = "auto"
    threads: int | None = Field(None, ge=1, le=64)
    spray: list[str] | None = None  # classes to spray; None keeps the model's own roles
    protect: list[str] | None = None
    timeout_s: float = Field(1.0, ge=0.05, le=10)  # maximum inference time per frame
    hash: HashConfig = HashConfig()
    stems: StemsConfig = StemsConfig()
    tiles: TilesConfig = TilesConfig()


class GreenConfig(DetectorConfig):
    backend = "sprayerd.detectors.factory:open_green"


class RowsConfig(DetectorConfig):
    backend = "sprayerd.detectors.rows.detector:open_rows"


class OnnxConfig(DetectorConfig):
    backend = "sprayerd.detectors.factory:open_onnx"


def _infer_backend(table: dict[str, Any]) -> object:
    model = table.get("model")
    # A plug-in never replaces a shipped model.
    return (
        model
        if model in ("green", "rows") or (model in DETECTORS.list_names() and model not in SHIPPED_MODEL_JOBS)
        else "onnx"
    )


DETECTORS = Registry("sprayerd.detectors", DetectorConfig, "model", _infer_backend)
