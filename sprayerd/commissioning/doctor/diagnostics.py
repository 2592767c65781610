"""Run all diagnostics on the computer and, if one is given, on a configuration."""

from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

from sprayerd.cameras.picamera import PiCamera
from sprayerd.cameras.source import DEFAULT_FPS
from sprayerd.commissioning.calibration.image_capture import capture_image, get_image_size
from sprayerd.commissioning.can_links import list_socketcan_sources
from sprayerd.commissioning.config_check import ConfigReport, check_config
from sprayerd.commissioning.doctor.camera_checks import check_field_of_view, check_v4l2_driver
from sprayerd.commissioning.doctor.can_checks import check_can_link
from sprayerd.commissioning.doctor.computer import check_priority, check_raspberry_pi
from sprayerd.commissioning.doctor.devices import find_devices, find_persistent_path, get_access_fix
from sprayerd.commissioning.doctor.diagnostic_result import DiagnosticResult
from sprayerd.commissioning.doctor.gpu_checks import GPU_OK_RESULT, check_gpu
from sprayerd.commissioning.doctor.host import Host
from sprayerd.commissioning.doctor.image_checks import check_focus, check_motion_blur
from sprayerd.commissioning.doctor.jetson_gpio import check_jetson_gpio
from sprayerd.commissioning.doctor.service_checks import check_service
from sprayerd.config.file import load_config_file
from sprayerd.config.rig import build_camera
from sprayerd.config.root import Config
from sprayerd.config.speed import CanConfig, FixedConfig, WheelConfig
from sprayerd.config.valves import GpiodConfig, RpiGpioConfig
from sprayerd.core.faults import FAULT_TABLE, FaultEffect
from sprayerd.errors import SprayerError
from sprayerd.ipc.control_client import DaemonClient, is_running
from sprayerd.valves.factory import load_driver

DEFAULT_KMH = 10.0
CLOSING_EFFECTS = {FaultEffect.CLOSE_ALL, FaultEffect.CLOSE_CAMERA, FaultEffect.CLOSE_DRIVER, FaultEffect.DISARMED}
SERIAL_LINK_DIRECTORY = Path("/dev/serial/by-path")


def run_diagnostics(path: Path | None, kmh: float | None, host: Host) -> Iterator[DiagnosticResult]:
    yield from find_devices(host)
    yield check_priority()
    if path is None:
        yield check_gpu(host)
        yield from check_raspberry_pi(uses_gpio=False, root=host.root)
        yield DiagnosticResult(
            "warning", "File", "no configuration was checked", "Name one, or write one with `sprayerd init`."
        )
        return
    try:
        config = load_config_file(path)
    except (SprayerError, OSError) as error:
        yield check_gpu(host)
        yield DiagnosticResult("problem", "File", str(error))
        return
    yield DiagnosticResult("ok", "File", f"{path} is valid")
    yield (gpu_result := check_gpu(host, config.detector.provider))
    yield from check_service(host, config, uses_gpu=gpu_result == GPU_OK_RESULT)
    uses_gpio = any(isinstance(driver, GpiodConfig | RpiGpioConfig) for driver in config.valves)
    yield from check_raspberry_pi(uses_gpio, host.root)
    yield from check_jetson_gpio(host, config)
    yield from _check_wiring(config, host)
    daemon_running = is_running(config)
    if daemon_running:
        yield from _check_daemon(config)
    kmh = kmh or next((speed.kmh for speed in config.speed if isinstance(speed, FixedConfig)), 0) or DEFAULT_KMH
    report = None
    try:
        report = check_config(config)
    except SprayerError as error:
        yield DiagnosticResult("problem", "Rig", str(error))
    for index, camera in enumerate(config.camera):
        if camera.kind == "v4l2":
            yield from check_v4l2_driver(host, f"Camera {index + 1}", camera)
        yield from _check_camera(config, index, report.fps[index] if report else DEFAULT_FPS, kmh, daemon_running)
    if report:
        yield from _check_capability(config, report, kmh)


def _check_wiring(config: Config, host: Host) -> Iterator[DiagnosticResult]:
    tables = [(f"Valves {number}", table) for number, table in enumerate(config.valves, 1)]
    for subject, table in [*tables, *((f"Speed {number}", table) for number, table in enumerate(config.speed, 1))]:
        try:
            if table in config.valves:
                load_driver(table)
            if port := getattr(table, "port", None):
                yield _check_port(subject, Path(port))
            elif isinstance(table, GpiodConfig) or (isinstance(table, WheelConfig) and table.pin is not None):
                from sprayerd.gpio_chips import find_chip

                yield _check_port(subject, Path(find_chip(table.chip, subject.split()[0].lower())))
            elif isinstance(table, CanConfig) and table in list_socketcan_sources(config):
                yield check_can_link(host, subject, table)
        except (SprayerError, OSError, ImportError) as error:
            yield DiagnosticResult("problem", subject, str(error))


def _check_port(subject: str, path: Path) -> DiagnosticResult:
    if fix := get_access_fix(path):
        return DiagnosticResult("problem", subject, f"{path} cannot be opened", fix)
    if path.name.startswith(("ttyUSB", "ttyACM")):
        persistent_path = find_persistent_path(path, SERIAL_LINK_DIRECTORY)
        fix = (
            f"Use {persistent_path if persistent_path != path else f'its name under {SERIAL_LINK_DIRECTORY}'} instead."
        )
        return DiagnosticResult("warning", subject, f"{path} may get another name when it is plugged in again", fix)
    return DiagnosticResult("ok", subject, f"{path} may be opened")


def _check_daemon(config: Config) -> Iterator[DiagnosticResult]:
    try:
        status = DaemonClient(config).get_status()
    except SprayerError as error:
        yield DiagnosticResult("problem", "Daemon", str(error))
        return
    yield DiagnosticResult("ok", "Daemon", f"running, {status.state}")
    for fault in status.faults:
        text = fault.text + (f": {fault.detail}" if fault.detail else "")
        yield DiagnosticResult(
            "problem" if FAULT_TABLE[fault.code].effect in CLOSING_EFFECTS else "warning", "Daemon", text, fault.remedy
        )


def _check_camera(
    config: Config, index: int, fps: float, kmh: float, daemon_running: bool
) -> Iterator[DiagnosticResult]:
    camera_config, subject = config.camera[index], f"Camera {index + 1}"
    camera = build_camera(camera_config)
    if daemon_running and camera_config.kind != "files":
        yield DiagnosticResult(
            "warning", subject, "the daemon has it, so its focus was not checked", "Stop the service first."
        )
    else:
        try:
            if camera_config.kind == "picamera2":
                with closing(PiCamera(camera_config)) as source:
                    yield check_field_of_view(subject, camera_config, source.sensor, source.size_px)
            image = capture_image(config, camera_config)
        except SprayerError as error:
            fix = get_access_fix(Path(camera_config.source)) if camera_config.kind == "v4l2" else None
            yield DiagnosticResult("problem", subject, str(error), fix or "")
        else:
            camera = build_camera(camera_config, get_image_size(image))
            yield check_focus(subject, image, camera.m_per_px)
    if camera_config.kind != "files":
        yield check_motion_blur(subject, camera_config, fps, camera.m_per_px, kmh)


def _check_capability(config: Config, report: ConfigReport, kmh: float) -> Iterator[DiagnosticResult]:
    processing_ms, top_kmh = 1000 * max(report.processing_times_s), 3.6 * report.top_speed_mps
    yield DiagnosticResult(
        "ok", "Detector", f"{config.detector.model} takes {processing_ms:.1f} ms on the {report.provider.upper()}"
    )
    if kmh > top_kmh:
        fix = "Drive slower, or raise the camera and move it further ahead."
        yield DiagnosticResult("problem", "Top speed", f"{top_kmh:.1f} km/h, which is below {kmh:g}", fix)
    else:
        yield DiagnosticResult("ok", "Top speed", f"{top_kmh:.1f} km/h")
    for warning in report.warnings:
        if warning not in report.camera_warnings:  # already reported by `_check_camera`
            text, _, fix = warning.partition(". ")
            yield DiagnosticResult("warning", "Rig", text.rstrip("."), fix)
