"""The job database's documents. Field names are its JSON keys, and those of the HTTP API and the MQTT payloads."""

from typing import Annotated, ClassVar, Literal

import msgspec
from msgspec import Meta

from sprayerd.core.geofence.zones import Line, Shape

SINGLE_LINE = r"\A[^\x00-\x1f\x7f]*\Z"
Identifier = Annotated[str, Meta(pattern=r"\A[0-9a-f]{1,32}\Z")]  # it appears in file names
Text = Annotated[str, Meta(max_length=200, pattern=SINGLE_LINE)]
RateLHa = Annotated[float, Meta(ge=1, le=20_000)]
Growing = Literal["fallow", "crop", "turf"]


class Document(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    kind: ClassVar[str]
    is_shared: ClassVar[bool] = True  # with the other sections of a boom

    id: Identifier


class Product(Document, frozen=True, kw_only=True):
    kind = "product"

    name: Text
    registration: Text = ""
    active_ingredient: Text = ""
    dose_per_ha: Annotated[float, Meta(gt=0, le=1000)] | None = None  # of concentrate, on a fully sprayed hectare
    dose_unit: Literal["L", "kg"] = "L"
    rate_l_ha: RateLHa | None = None  # of the mix
    min_l_ha: RateLHa | None = None
    max_l_ha: RateLHa | None = None
    selective: bool = False
    buffer_m: Annotated[float, Meta(ge=0, le=1000)] = 0.0

    def __post_init__(self) -> None:
        _check_name(self.name)
        if self.rate_l_ha and self.min_l_ha and self.max_l_ha:
            if not (self.min_l_ha <= self.rate_l_ha <= self.max_l_ha and self.min_l_ha < self.max_l_ha):
                raise ValueError(
                    f"rate_l_ha ({self.rate_l_ha:g}) must be between min_l_ha ({self.min_l_ha:g}) "
                    f"and a greater max_l_ha ({self.max_l_ha:g})"
                )
        elif self.rate_l_ha or self.min_l_ha or self.max_l_ha:
            raise ValueError("give all of rate_l_ha, min_l_ha and max_l_ha from the label, or none of them")


class FarmField(Document, frozen=True, kw_only=True):
    kind = "field"

    name: Text
    area_ha: float | None = None
    no_spray_count: int = 0
    outlines: tuple[Line, ...] = ()  # decimated, to find the nearest field

    def __post_init__(self) -> None:
        _check_name(self.name)


class NamedShape(msgspec.Struct, frozen=True):
    shape: Shape
    name: str = ""
    area_ha: float | None = None


class FieldShapes(Document, frozen=True, kw_only=True):
    """It has its field's ID. It is a separate document because it may be megabytes long."""

    kind = "shapes"

    boundaries: tuple[NamedShape, ...] = ()
    no_spray: tuple[NamedShape, ...] = ()


class Weather(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    wind_kmh: Annotated[float, Meta(ge=0, le=200)] | None = None
    wind_direction: Text = ""
    temperature_c: Annotated[float, Meta(ge=-50, le=70)] | None = None
    humidity_pct: Annotated[float, Meta(ge=0, le=100)] | None = None
    conditions: Text = ""


class Job(Document, frozen=True, kw_only=True):
    """It has copies of its field's name and of its product, so that later edits do not change the diary."""

    kind = "job"

    name: Text
    state: Literal["planned", "running", "paused", "finished"] = "planned"
    sequence: int = 0  # the order of creation, as a sprayer's clock may be unset
    field_id: Identifier | None = None
    field_name: str = ""
    field_area_ha: float | None = None
    product: Product | None = None
    growing: Growing | None = None
    crop: Text = ""
    operator: Text = ""
    rate_l_ha: RateLHa | None = None
    weather: Weather = Weather()
    notes: Annotated[str, Meta(max_length=2000)] = ""
    timezone: Text = ""  # an IANA name; empty for the computer's

    def __post_init__(self) -> None:
        _check_name(self.name)


class ConfiguredJob(Job, frozen=True, kw_only=True):
    """The diary's entry for ground that was sprayed with no cab job loaded."""

    kind, is_shared = "configured job", False


class Selection(Document, frozen=True, kw_only=True):
    """The cab job that is loaded. Its ID identifies the configuration, or the boom."""

    kind = "selection"

    job_id: Identifier | None = None


class Refill(msgspec.Struct, frozen=True):
    unix_s: float
    level_l: float
    previous_l: float | None


class JobProgress(Document, frozen=True, kw_only=True):
    """What this section has observed of the job with the same ID."""

    kind, is_shared = "progress", False

    totals: dict[str, float] = {}  # of the whole boom
    section_totals: dict[str, float] = {}  # of this section; used if its checkpoint is lost
    run_count: int = 0
    start_unix_s: float | None = None  # the first and the last moment at which it was armed
    end_unix_s: float | None = None
    spraying_s: float = 0.0
    latitude: float | None = None
    longitude: float | None = None
    refills: tuple[Refill, ...] = ()
    recording_paths: tuple[str, ...] = ()
    peer_jobs: tuple[tuple[str, str], ...] = ()  # each other section's name, with each job ID under which it recorded


DOCUMENT_TYPES = {
    document_type.kind: document_type
    for document_type in (Product, FarmField, FieldShapes, Job, ConfiguredJob, Selection, JobProgress)
}


def _check_name(name: str) -> None:
    if not name.strip():
        raise ValueError("name must not be empty")
