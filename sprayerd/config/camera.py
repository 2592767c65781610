"""The [[camera]] tables."""

import re
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, ValidationInfo, field_validator, model_validator

from sprayerd.config.registry import Registry
from sprayerd.config.table import Table, get_config_directory

MAX_SIDE_PX = 8192
Pixels = Annotated[int, Field(ge=16, le=MAX_SIDE_PX)]
Degrees = Annotated[float, Field(ge=-360, le=360)]
CameraKind = Literal["v4l2", "picamera2", "argus", "rtsp", "files"]
_URL_PARTS = re.compile(r"(?P<scheme>[a-z][a-z0-9+]*)://(?P<authority>[^/?#]*)(?P<rest>.*)", re.IGNORECASE | re.DOTALL)
_HOST_AND_PORT = re.compile(r"([\w.-]+|\[[0-9a-fA-F:.]+\])(:\d{1,5})?")
# Another protocol's URL, or an RTSP URL with a mistyped or missing scheme.
_URL_SYNTAX = re.compile(r"://|^\s*rtsps?(:|//)|^[^/:]*:.*@|(pass|pwd)[a-z]*=", re.IGNORECASE)


def infer_camera_kind(source: str) -> CameraKind:
    if source.startswith("/dev/"):
        return "v4l2"
    if re.fullmatch(r"picamera2(:\d)?", source):
        return "picamera2"
    if re.fullmatch(r"argus(:\d)?", source):
        return "argus"
    return "rtsp" if source.lower().startswith(("rtsp://", "rtsps://")) else "files"


def redact_source(source: str) -> str:
    """Reduce a URL to its scheme, host and port, as every other part can contain a password. A path is unchanged."""
    if not (url := _URL_PARTS.search(source)):
        return source
    host = url["authority"].rpartition("@")[2]
    # With a later "@", the parsed host may be the start of a password that contains "/", "?" or "#".
    is_host = _HOST_AND_PORT.fullmatch(host) and "@" not in url["rest"]
    return f"{url['scheme']}://{host if is_host else '...'}"


class LensConfig(Table):
    """OpenCV intrinsics at the calibration resolution."""

    size_px: tuple[Pixels, Pixels]
    focal_px: tuple[Annotated[float, Field(gt=1)], Annotated[float, Field(gt=1)]]
    centre_px: tuple[float, float]
    distortion: tuple[float, float, float, float, float] | None = None


class CameraConfig(Table):
    """The base of every camera's configuration model."""

    backend: ClassVar[str]
    is_recorded: ClassVar[bool] = False  # `source` is the path of a recording

    driver: str | None = None  # None: inferred from `source`
    source: str = Field(min_length=1, repr=False)
    height_m: float = Field(ge=0.05, le=5)
    ahead_m: float = Field(ge=-5, le=15)
    right_m: float = Field(0.0, ge=-30, le=30)
    pitch_deg: float = Field(0.0, ge=-90, le=90)
    roll_deg: float = Field(0.0, ge=-90, le=90)
    yaw_deg: Degrees = 0.0
    rotation_deg: Degrees = 0.0
    mirrored: bool = False
    hfov_deg: float | None = Field(None, ge=5, le=160)
    lens: LensConfig | None = None
    readout_ms: float | None = Field(None, ge=-100, le=100)
    follow_height: bool = True
    row_right_m: float | None = Field(None, ge=-30, le=30)

    size_px: tuple[Pixels, Pixels] | None = None
    fps: float | None = Field(None, ge=0.1, le=1000)
    longest_exposure_ms: float | None = Field(None, ge=0.1, le=100)
    gain: float | None = Field(None, ge=0, le=10000)
    white_balance_k: int | None = Field(None, ge=2000, le=10000)
    delay_ms: float | None = Field(None, ge=-100, le=2000)
    timeout_s: float = Field(0.5, ge=0.05, le=10)

    every_nth_frame: int = Field(10, ge=1, le=1000)
    fixed_stride: bool = False
    overlap_pct: float = Field(25, ge=0, le=80)

    @property
    def kind(self) -> str:
        return "files" if self.is_recorded else self.driver or infer_camera_kind(self.source)

    @property
    def name(self) -> str:
        """The source without credentials: the only form for messages, logs and records."""
        return redact_source(self.source)

    @field_validator("source", mode="before")
    @classmethod
    def _resolve_source(cls, source: object, info: ValidationInfo) -> object:
        if info.data.get("driver") not in (None, "v4l2") and not cls.is_recorded:
            return source
        if type(source) is int:
            return f"/dev/video{source}"
        if isinstance(source, str) and source and infer_camera_kind(source) == "files":
            path = get_config_directory(info) / Path(source).expanduser()
            # Rejected here, because later messages would quote it as a file name, password included.
            if _URL_SYNTAX.search(source) and not path.exists():
                raise ValueError("no such file; a network camera's URL must start with rtsp:// or rtsps://")
            return str(path)
        return source

    @model_validator(mode="after")
    def _check_required_keys(self) -> CameraConfig:
        if self.hfov_deg is None and self.lens is None:
            raise ValueError("hfov_deg is missing; give the horizontal field of view in degrees, such as 65")
        if self.kind == "rtsp" and self.delay_ms is None:
            raise ValueError("delay_ms is missing; give the RTSP stream's latency, typically 100 to 400 ms")
        return self


class V4l2Config(CameraConfig):
    backend = "sprayerd.cameras.v4l2:V4l2Camera"


class PiCameraConfig(CameraConfig):
    backend = "sprayerd.cameras.picamera:PiCamera"


class ArgusConfig(CameraConfig):
    backend = "sprayerd.cameras.argus:ArgusCamera"


class RtspConfig(CameraConfig):
    backend = "sprayerd.cameras.rtsp:RtspCamera"


class FilesConfig(CameraConfig):
    backend = "sprayerd.cameras.factory:open_files"
    is_recorded = True


def _infer_driver(table: dict[str, Any]) -> object:
    source = table.get("source")
    return table.get("driver") or ("v4l2" if type(source) is int else infer_camera_kind(str(source)))


CAMERAS = Registry("sprayerd.cameras", CameraConfig, "driver", _infer_driver)
