"""Running a detector on a standalone image, which has no camera geometry."""

from collections.abc import Mapping, Sequence

from sprayerd.datasets.annotations import LabelledImage, list_classes
from sprayerd.detectors.detector import Detector, Image, View
from sprayerd.detectors.model.metadata import Role
from sprayerd.detectors.model.model_detector import ModelDetector
from sprayerd.detectors.model.roles import infer_roles
from sprayerd.detectors.rows.detector import RowsDetector

ASSUMED_M_PER_PX = 0.002
ASSUMED_SHORT_SIDE_M = 1.0


def estimate_view(image: Image, detector: Detector, m_per_px: float | None = None) -> View:
    """If `m_per_px` is None, assume the scale of the model's training images."""
    if m_per_px is None and isinstance(detector, ModelDetector) and (info := detector.model.info).m_per_px:
        m_per_px = info.m_per_px * (min(info.input_size) / min(image.shape[:2]) if info.input_size else 1)
    if m_per_px is None and isinstance(detector, RowsDetector):
        m_per_px = ASSUMED_SHORT_SIDE_M / min(image.shape[:2])
    return View(m_per_px or ASSUMED_M_PER_PX)


def complete_roles(samples: Sequence[LabelledImage], known_roles: Mapping[str, Role]) -> dict[str, Role]:
    """Return `known_roles`, plus a role for each other labelled class: inferred from its name, or else `ignore`."""
    class_names = list_classes(samples)
    inferred_roles = infer_roles(class_names)
    return {**{name: inferred_roles.get(name, "ignore") for name in class_names}, **known_roles}
