"""The root configuration model, and validation across tables."""

from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from pydantic import (
    BeforeValidator,
    ConfigDict,
    Field,
    PlainSerializer,
    PrivateAttr,
    SerializeAsAny,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)

from sprayerd.config.cab import BoomConfig, CabConfig
from sprayerd.config.camera import CAMERAS, CameraConfig
from sprayerd.config.detector import DETECTORS, SHIPPED_MODEL_JOBS, DetectorConfig
from sprayerd.config.job import JobConfig, RecordConfig, SprayConfig
from sprayerd.config.nozzles import NozzlesConfig
from sprayerd.config.registry import Registry
from sprayerd.config.speed import SPEED_SOURCES, SpeedConfig, list_speed_errors
from sprayerd.config.table import Table, as_list, get_config_directory
from sprayerd.config.valves import ValvesConfig
from sprayerd.config.zones import GnssConfig, ZonesConfig
from sprayerd.errors import SprayerError

VERSION = 1
MAX_CAMERAS = 32
MAX_DRIVERS = 32
MAX_SPEED_SOURCES = 8
VALVE_DRIVERS = Registry("sprayerd.valve_drivers", ValvesConfig, "driver")
REGISTRIES: dict[str, Registry[Any]] = {
    "camera": CAMERAS,
    "detector": DETECTORS,
    "speed": SPEED_SOURCES,
    "valves": VALVE_DRIVERS,
}
CameraTable = Annotated[SerializeAsAny[CameraConfig], BeforeValidator(CAMERAS.validate_field)]
DetectorTable = Annotated[SerializeAsAny[DetectorConfig], BeforeValidator(DETECTORS.validate_field)]
SpeedTable = Annotated[SerializeAsAny[SpeedConfig], BeforeValidator(SPEED_SOURCES.validate_field)]
ValvesTable = Annotated[
    ValvesConfig, BeforeValidator(VALVE_DRIVERS.validate_field), PlainSerializer(VALVE_DRIVERS.serialize_field)
]
_scalar_or_list = BeforeValidator(as_list)


def get_path_lock_names(path: Path) -> list[str]:
    """Return the absolute `path` as given, then resolved: a symbolic link may later be removed or changed."""
    return list(dict.fromkeys([str(path), str(path.resolve())]))


class _NozzlePositions(Table):
    model_config = ConfigDict(extra="ignore")

    right_m: Annotated[list[float], _scalar_or_list]


class Wiring(Table):
    """The subset that `valves off` reads, so that an error elsewhere in the file cannot keep a valve open."""

    model_config = ConfigDict(extra="ignore")

    nozzles: _NozzlePositions | NozzlesConfig
    valves: Annotated[list[ValvesTable], _scalar_or_list] = Field([], max_length=MAX_DRIVERS)
    _path: Path = PrivateAttr(Path("sprayerd.toml"))

    @property
    def path(self) -> Path:
        return self._path

    @property
    def drivers(self) -> list[ValvesConfig]:
        """The valve tables, each with an explicit `nozzles` list."""
        all_nozzles = tuple(range(1, len(self.nozzles.right_m) + 1))
        return [replace(driver, nozzles=driver.nozzles or all_nozzles) for driver in self.valves]

    def get_lock_names(self) -> list[str]:
        """Return the names of the device locks that the daemon must hold."""
        return [
            *(lock_name for driver in self.valves for lock_name in driver.get_lock_names()),
            *get_path_lock_names(self.path.absolute()),
        ]

    @field_validator("valves")
    @classmethod
    def _resolve_valve_paths(cls, valves: list[ValvesConfig], info: ValidationInfo) -> list[ValvesConfig]:
        return [driver.resolve_paths(get_config_directory(info)) for driver in valves]

    @model_validator(mode="after")
    def _store_path(self, info: ValidationInfo) -> Wiring:
        self._path = (info.context or {}).get("path", self._path)
        return self


class Config(Wiring):
    model_config = ConfigDict(extra="forbid")

    version: int = Field(VERSION, ge=1)
    camera: Annotated[list[CameraTable], _scalar_or_list] = Field(min_length=1, max_length=MAX_CAMERAS)
    detector: DetectorTable
    nozzles: NozzlesConfig
    speed: Annotated[list[SpeedTable], _scalar_or_list] = Field(min_length=1, max_length=MAX_SPEED_SOURCES)
    spray: SprayConfig = SprayConfig()
    job: JobConfig | None = None
    cab: CabConfig = CabConfig()
    boom: BoomConfig | None = None
    gnss: GnssConfig = GnssConfig()
    zones: ZonesConfig | None = None
    record: RecordConfig = RecordConfig()

    @property
    def directory(self) -> Path:
        return self.path.parent

    @property
    def has_measured_speed(self) -> bool:
        """A fixed speed, or one that is itself scaled by a camera's height, cannot measure that height."""
        return self.speed[0].source not in ("fixed", "vision")

    @property
    def endangers_crop(self) -> bool:
        return self.job is not None and self.job.endangers_crop

    def with_job(self, table: dict[str, Any]) -> Config:
        """Return a copy with another [job] table. Raise SprayerError if the other tables do not allow it."""
        try:
            config = self.model_copy(update={"job": JobConfig.model_validate(table)})
        except ValidationError as error:
            raise SprayerError(error.errors()[0]["msg"].removeprefix("Value error, ")) from error
        if errors := config._list_job_errors():
            raise SprayerError(errors[0])
        return config

    @field_validator("cab", "boom")
    @classmethod
    def _resolve_table_paths(
        cls, table: CabConfig | BoomConfig | None, info: ValidationInfo
    ) -> CabConfig | BoomConfig | None:
        return table and table.resolve_paths(get_config_directory(info))

    @model_validator(mode="after")
    def _check_consistency(self) -> Config:
        speed_errors = list_speed_errors(self.speed, len(self.camera), len(self.nozzles.right_m), self.valves)
        if errors := self._list_wiring_errors() + speed_errors + self._list_job_errors():
            raise ValueError("\n".join(errors))
        return self

    def _list_wiring_errors(self) -> list[str]:
        if not self.valves:
            return []
        if len(self.valves) > 1 and any(driver.nozzles is None for driver in self.valves):
            return ["valves.nozzles: with several [[valves]] tables, each must list the nozzles that it serves"]
        nozzle_count, errors = len(self.nozzles.right_m), []
        for number, driver in enumerate(self.drivers, 1):
            key_path = f"valves[{number}]" if len(self.valves) > 1 else "valves"
            errors += [f"{key_path}: {error}" for error in driver.list_errors(len(driver.nozzles or ()))]
        nozzle_uses = Counter(nozzle for driver in self.drivers for nozzle in driver.nozzles or ())
        if out_of_range := [nozzle for nozzle in nozzle_uses if nozzle > nozzle_count]:
            errors.append(f"valves.nozzles: there is no nozzle {out_of_range[0]}; nozzles.right_m lists {nozzle_count}")
        if miscounted := [nozzle for nozzle in range(1, nozzle_count + 1) if nozzle_uses[nozzle] != 1]:
            errors.append(
                f"valves.nozzles: nozzle {miscounted[0]} is listed {nozzle_uses[miscounted[0]]} times; list each once"
            )
        if duplicates := [
            lock_name for lock_name, use_count in Counter(self.get_lock_names()).items() if use_count > 1
        ]:
            errors.append(f"valves: two tables use {duplicates[0]}; give each its own")
        for name, use_count in Counter(name for driver in self.valves for name in driver.inputs).items():
            if use_count > 1:
                errors.append(f"valves: {name} is wired in {use_count} tables; keep it in one")
        if (sensor_table_count := sum(driver.has_liquid_sensors for driver in self.valves)) > 1:
            errors.append(
                f"valves: {sensor_table_count} tables have liquid sensors; fit them in the boom's one supply line"
            )
        if sensor_table_count and not self.nozzles.flow_lpm:
            errors.append("nozzles.flow_lpm: missing; the flow meter and the pressure sensor are compared with it")
        return errors

    def _list_job_errors(self) -> list[str]:
        job, model, errors = self.job, self.detector.model, []
        if job and (job.target_l_ha or job.tank_l) and not self.nozzles.flow_lpm:
            errors.append("nozzles.flow_lpm: missing; the job's dose and tank need each nozzle's flow in L/min")
        if job and job.endangers_crop:
            unsafe_settings = {
                f'detector.model: "{model}"': model in SHIPPED_MODEL_JOBS and SHIPPED_MODEL_JOBS[model] != job.growing,
                'spray.mode: "broadcast"': self.spray.mode == "broadcast",
                'spray.when_blind: "broadcast"': self.spray.when_blind == "broadcast",
                f'spray.crop_protection: "{self.spray.crop_protection}"': self.spray.crop_protection
                in ("off", "balanced"),
            }
            errors += [
                f"{setting} would spray the {job.growing} with a product that is not selective; "
                "change it, or set job.selective = true if the label says so"
                for setting, is_set in unsafe_settings.items()
                if is_set
            ]
        return errors
