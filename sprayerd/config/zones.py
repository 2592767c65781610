"""The [zones] and [gnss] tables, and the features of the zone files."""

from typing import Annotated, NamedTuple

from pydantic import BeforeValidator, Field, model_validator

from sprayerd.config.table import LocalPath, Table, as_list
from sprayerd.core.geofence.zones import Shape

MAX_FILE_COUNT = 100
Files = Annotated[list[LocalPath], BeforeValidator(as_list), Field(max_length=MAX_FILE_COUNT)]


class Feature(NamedTuple):
    """A shape as read. Its `holes` are the rings after the first, wherever they lie."""

    source: str  # the configuration key and file, as the prefix of an error message
    shape: Shape
    is_exclusion: bool = False  # by its properties
    has_ring_order: bool = True  # a shapefile marks holes by winding instead
    name: str = ""


class GnssConfig(Table):
    """The antenna's offset from the centre of the nozzle line."""

    ahead_m: float = Field(0.0, ge=-30, le=30)
    right_m: float = Field(0.0, ge=-30, le=30)

    @property
    def is_measured(self) -> bool:
        return "ahead_m" in self.model_fields_set


class ZonesConfig(Table):
    boundary: Files = Field([])
    no_spray: Files = Field([])
    buffer_m: float = Field(0.0, ge=0, le=1000)
    margin_m: float = Field(1.0, ge=0.02, le=100)
    timeout_s: float = Field(1.5, ge=0.1, le=5)

    @model_validator(mode="after")
    def _check_has_file(self) -> ZonesConfig:
        # Without files, `margin_m` and `timeout_s` apply to the fields of cab jobs.
        if not (self.boundary or self.no_spray or self.model_fields_set & {"margin_m", "timeout_s"}):
            raise ValueError("give boundary, no_spray or both, as files")
        return self
