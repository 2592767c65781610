"""Checks of a camera's driver: timestamps, and the field of view of its sensor mode."""

from collections.abc import Iterator
from pathlib import Path

from sprayerd.cameras.argus import list_csi_nodes
from sprayerd.cameras.csi_camera import compute_uncropped_size_px
from sprayerd.cameras.picamera import Sensor, is_same_hfov, scale_hfov_deg
from sprayerd.commissioning.doctor.diagnostic_result import DiagnosticResult
from sprayerd.commissioning.doctor.host import Host
from sprayerd.config.camera import CameraConfig

PI_CSI_PREFIXES = ("unicam", "rp1-cfe")
HARDWARE_TIMESTAMPS_PATH = "sys/module/uvcvideo/parameters/hwtimestamps"


def get_csi_source(host: Host, node_name: str) -> str | None:
    """Return the `source` for a V4L2 node that is a CSI sensor, which gives only raw Bayer frames."""
    if node_name in (jetson_nodes := list_csi_nodes(host.root)):
        return f"argus:{jetson_nodes.index(node_name)}"
    is_pi_sensor = host.read_text(f"sys/class/video4linux/{node_name}/name").startswith(PI_CSI_PREFIXES)
    return "picamera2" if is_pi_sensor else None


def check_v4l2_driver(host: Host, subject: str, camera: CameraConfig) -> Iterator[DiagnosticResult]:
    node_name = Path(camera.source).resolve().name
    if source := get_csi_source(host, node_name):
        yield DiagnosticResult("problem", subject, f"{camera.name} gives raw Bayer frames", f'Set source = "{source}".')
    is_usb = (host.root / f"sys/class/video4linux/{node_name}/device/driver").resolve().name == "uvcvideo"
    if is_usb and host.read_text(HARDWARE_TIMESTAMPS_PATH) == "0":
        text = "its frames are stamped when they arrive, not when they are exposed, so spray lands late"
        fix = (
            "`echo options uvcvideo hwtimestamps=1 | sudo tee /etc/modprobe.d/sprayerd.conf`, reboot, "
            "then run `sprayerd calibrate timing`."
        )
        yield DiagnosticResult("warning", subject, text, fix)


def check_field_of_view(
    subject: str, camera: CameraConfig, sensor: Sensor, size_px: tuple[int, int]
) -> DiagnosticResult:
    if camera.lens or not camera.hfov_deg:
        return DiagnosticResult("ok", subject, f"{sensor.model}, with a calibrated lens")
    if module_hfov_deg := sensor.get_hfov_deg(size_px):
        text = f"Raspberry Pi's {sensor.model} module sees {module_hfov_deg:.1f}° at {size_px[0]}×{size_px[1]}"
        if is_same_hfov(camera.hfov_deg, module_hfov_deg):
            return DiagnosticResult("ok", subject, text)
        fix = f"Set hfov_deg = {module_hfov_deg:.1f}, or for another lens run `sprayerd calibrate lens`."
        return DiagnosticResult("warning", subject, f"{text}, not {camera.hfov_deg:g}°", fix)
    cropped_hfov_deg = scale_hfov_deg(camera.hfov_deg, sensor.get_width_fraction(size_px))
    if is_same_hfov(camera.hfov_deg, cropped_hfov_deg):
        return DiagnosticResult("ok", subject, f"the image spans the whole width of the {sensor.model}")
    text = f"size_px crops the {sensor.model}: a lens of {camera.hfov_deg:g}° sees {cropped_hfov_deg:.1f}°"
    fix = f"Set size_px = {list(compute_uncropped_size_px(sensor.mode_size_px))}, or run `sprayerd calibrate lens`."
    return DiagnosticResult("warning", subject, text, fix)
