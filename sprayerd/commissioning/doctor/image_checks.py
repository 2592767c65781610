"""Checks of a camera's exposure, focus, and motion blur at working speed."""

import math

import cv2
import numpy as np

from sprayerd.cameras.image_quality import WHITE_LEVEL, assess_image_quality
from sprayerd.cameras.source import Image
from sprayerd.commissioning.doctor.diagnostic_result import DiagnosticResult
from sprayerd.config.camera import CameraConfig

# The approximate input resolution of the detectors; finer detail has no effect.
WORKING_M_PER_PX = 0.002
PROBE_BLUR_PX = 1.5
STRONGEST_EDGES_PCT = 2
MAX_DEFOCUS_PX = 2.0
MAX_MOTION_BLUR_PX = 3.0
MAX_CLIPPED_PCT = 5
MIN_BRIGHTNESS_PCT = 15
_EXPOSURE_PROBLEMS = {
    "dark": ("the image is black", "Uncover the lens, or add light."),
    "glare": ("the image is white", "Shade the lens, or set longest_exposure_ms."),
}


def measure_defocus_px(image: Image) -> float:
    """Estimate the edge width from the gradient attenuation by a known blur. It is independent of contrast."""
    grey = cv2.GaussianBlur(cv2.cvtColor(image, cv2.COLOR_BGR2GRAY).astype(np.float32), (0, 0), 0.8)  # suppress noise
    sharp_gradient, blurred_gradient = (
        cv2.magnitude(cv2.Scharr(image_variant, -1, 1, 0), cv2.Scharr(image_variant, -1, 0, 1))
        for image_variant in (grey, cv2.GaussianBlur(grey, (0, 0), PROBE_BLUR_PX))
    )
    edge_mask = blurred_gradient >= np.percentile(blurred_gradient, 100 - STRONGEST_EDGES_PCT)
    gradient_ratio = float(sharp_gradient[edge_mask].sum() / (blurred_gradient[edge_mask].sum() + 1e-9))
    return math.sqrt(max(0.0, PROBE_BLUR_PX**2 / max(gradient_ratio**2 - 1, 0.02) - 1))


def check_focus(subject: str, image: Image, m_per_px: float) -> DiagnosticResult:
    if (quality := assess_image_quality(image)[0]) in _EXPOSURE_PROBLEMS:
        return DiagnosticResult("problem", subject, *_EXPOSURE_PROBLEMS[quality])
    scale = min(1.0, m_per_px / WORKING_M_PER_PX)
    blur_px = measure_defocus_px(
        np.asarray(cv2.resize(image, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA), np.uint8)
    )
    text = f"edges are {1000 * blur_px * m_per_px / scale:.1f} mm wide"
    fix = "Aim it at soil or the chessboard, clean the lens, and turn its ring to minimize the edge width."
    if blur_px > MAX_DEFOCUS_PX:
        return DiagnosticResult("warning", subject, f"out of focus: {text}", fix)
    if quality == "featureless":
        return DiagnosticResult("warning", subject, "the image shows no detail", fix)
    return DiagnosticResult("ok", subject, f"in focus: {text}")


def check_exposure(subject: str, image: Image) -> DiagnosticResult:
    grey = cv2.cvtColor(image[::4, ::4], cv2.COLOR_BGR2GRAY)
    brightness_pct, clipped_pct = 100 * float(grey.mean()) / 255, 100 * float(np.mean(grey >= WHITE_LEVEL))
    text = f"{brightness_pct:.0f}% bright, {clipped_pct:.0f}% clipped"
    if clipped_pct > MAX_CLIPPED_PCT:
        return DiagnosticResult("warning", subject, text, _EXPOSURE_PROBLEMS["glare"][1])
    if brightness_pct < MIN_BRIGHTNESS_PCT:
        return DiagnosticResult("warning", subject, text, _EXPOSURE_PROBLEMS["dark"][1])
    return DiagnosticResult("ok", subject, text)


def check_motion_blur(subject: str, camera: CameraConfig, fps: float, m_per_px: float, kmh: float) -> DiagnosticResult:
    """Without `longest_exposure_ms`, assume the worst case: an exposure of one frame period."""
    exposure_ms, max_blur_mm = (
        camera.longest_exposure_ms or 1000 / fps,
        1000 * MAX_MOTION_BLUR_PX * max(m_per_px, WORKING_M_PER_PX),
    )
    blur_mm = exposure_ms * kmh / 3.6
    text = f"up to {blur_mm:.0f} mm of blur at {kmh:g} km/h, from {exposure_ms:.3g} ms of exposure"
    if blur_mm <= max_blur_mm:
        return DiagnosticResult("ok", subject, text)
    max_exposure_ms = max(0.1, math.floor(10 * max_blur_mm * 3.6 / kmh) / 10)
    fix = f"Set longest_exposure_ms = {max_exposure_ms:g}"
    if camera.kind == "rtsp":
        fix = f"Limit the shutter to {max_exposure_ms:g} ms on the camera's own page"
    return DiagnosticResult("warning", subject, text, f"{fix}, and add light if the image is then dark.")
