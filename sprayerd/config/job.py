"""The [job], [spray] and [record] tables: what is sprayed, how, and what is recorded of it."""

from typing import Annotated, Literal

from pydantic import AfterValidator, Field, model_validator

from sprayerd.config.table import LocalPath, Table
from sprayerd.core.spray_settings import MAX_MIN_WEED_MM, Sensitivity, normalize_sensitivity


class SprayConfig(Table):
    mode: Literal["spot", "broadcast"] = "spot"
    sensitivity: Annotated[Sensitivity, AfterValidator(normalize_sensitivity)] = "medium"
    min_weed_mm: float = Field(0, ge=0, le=MAX_MIN_WEED_MM)
    margin_along_mm: float = Field(10, ge=0, le=1000)
    margin_across_mm: float = Field(0, ge=0, le=1000)
    height_tolerance_mm: float = Field(0, ge=0, le=500)
    crop_protection: Literal["auto", "off", "balanced", "strict"] = "auto"
    crop_margin_mm: float = Field(20, ge=0, le=200)
    when_blind: Literal["close", "broadcast"] = "close"
    slowest_kmh: float = Field(0.5, ge=0.1, le=30)
    cell_mm: float = Field(5, ge=2, le=50)
    overlap_shutoff: bool = True


class RecordConfig(Table):
    enabled: bool = True
    folder: LocalPath | None = None  # None: `jobs` in the state directory
    frames_gb: float = Field(4.0, ge=0, le=100_000)
    frame_every_s: float = Field(0.0, ge=0, le=3600)  # 0: every processed frame
    keep_free_gb: float = Field(1.0, ge=0, le=100_000)
    while_disarmed: bool = False


DoseLHa = Annotated[float, Field(ge=1, le=20000)]


class JobConfig(Table):
    name: str = Field("", max_length=200)
    growing: Literal["fallow", "crop", "turf"]
    selective: bool = False  # whether the product is harmless to `growing`
    target_l_ha: DoseLHa | None = None
    allowed_l_ha: tuple[DoseLHa, DoseLHa] | None = None
    tank_l: float | None = Field(None, gt=0, le=100000)

    @property
    def endangers_crop(self) -> bool:
        return self.growing != "fallow" and not self.selective

    @model_validator(mode="after")
    def _check_dose(self) -> JobConfig:
        if (self.target_l_ha is None) != (self.allowed_l_ha is None):
            raise ValueError("give both target_l_ha and allowed_l_ha = [min, max], from the product's label")
        if self.target_l_ha and self.allowed_l_ha:
            min_l_ha, max_l_ha = self.allowed_l_ha
            if not (min_l_ha <= self.target_l_ha <= max_l_ha and min_l_ha < max_l_ha):
                raise ValueError(
                    f"allowed_l_ha must be [min, max] with target_l_ha ({self.target_l_ha:g}) between them, "
                    f"got [{min_l_ha:g}, {max_l_ha:g}]"
                )
        return self
