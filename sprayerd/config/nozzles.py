"""The [nozzles] table."""

import math
from itertools import pairwise
from typing import Annotated

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from sprayerd.config.table import Table, as_list

MAX_NOZZLES = 1024
MAX_BAND_WIDTH_M = 3.0


def _check_milliseconds(time_ms: float) -> float:
    if 0 < time_ms < 0.5:
        raise ValueError(f"{time_ms:g} looks like seconds; give milliseconds, {1000 * time_ms:g}")
    return time_ms


_scalar_or_list = BeforeValidator(as_list)
LagsMs = Annotated[list[Annotated[float, Field(ge=0, le=2000), AfterValidator(_check_milliseconds)]], _scalar_or_list]
LengthsM = Annotated[list[Annotated[float, Field(ge=0.005, le=MAX_BAND_WIDTH_M)]], _scalar_or_list]


class NozzlesConfig(Table):
    """Every list but `right_m` has one value for all nozzles, or one for each."""

    right_m: Annotated[list[Annotated[float, Field(ge=-30, le=30)]], _scalar_or_list] = Field(
        min_length=1, max_length=MAX_NOZZLES
    )
    ahead_m: Annotated[list[Annotated[float, Field(ge=-3, le=3)]], _scalar_or_list] = Field([0.0])
    width_m: LengthsM | None = None
    fan_deg: Annotated[list[Annotated[float, Field(ge=5, le=150)]], _scalar_or_list] | None = None
    height_m: LengthsM | None = None
    open_ms: LagsMs
    close_ms: LagsMs
    flight_ms: LagsMs
    shortest_pulse_ms: LagsMs | None = None
    shortest_gap_ms: LagsMs | None = None
    flow_lpm: Annotated[list[Annotated[float, Field(ge=0.01, le=50)]], _scalar_or_list] | None = None
    pattern_m: float = Field(0.1, ge=0.01, le=0.5)
    pwm_hz: float = Field(25, ge=1, le=100)
    behind_axle_m: float = Field(0.0, ge=-15, le=15)

    def expand_per_nozzle(self, values: list[float]) -> list[float]:
        return values * len(self.right_m) if len(values) == 1 else values

    @property
    def widths_m(self) -> list[float]:
        if self.fan_deg and self.height_m:
            fans = zip(self.expand_per_nozzle(self.fan_deg), self.expand_per_nozzle(self.height_m), strict=True)
            return [2 * height_m * math.tan(math.radians(fan_deg) / 2) for fan_deg, height_m in fans]
        return self.expand_per_nozzle(self.width_m or [])

    @model_validator(mode="after")
    def _check_consistency(self) -> NozzlesConfig:
        nozzle_count = len(self.right_m)
        for key, values in self:
            if isinstance(values, list) and len(values) not in (1, nozzle_count):
                raise ValueError(
                    f"{key} has {len(values)} values for {nozzle_count} nozzles; give one, or one for each"
                )
        width_keys = [key for key in ("width_m", "fan_deg", "height_m") if getattr(self, key)]
        if width_keys not in (["width_m"], ["fan_deg", "height_m"]):
            raise ValueError("give the band that a nozzle wets either as width_m, or as fan_deg and height_m")
        if max(self.widths_m) > MAX_BAND_WIDTH_M:
            raise ValueError(f"fan_deg and height_m give a band of {max(self.widths_m):.1f} m; check both")
        for number, (left_m, right_m) in enumerate(pairwise(self.right_m), 2):
            if right_m <= left_m:
                raise ValueError(
                    f"right_m puts nozzle {number} no further right than the one before; start at the left"
                )
        return self
