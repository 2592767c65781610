"""Dispatches a detector to the evaluation for its method."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from sprayerd.datasets.annotations import LabelledImage, list_classes
from sprayerd.detectors.detector import Detector
from sprayerd.detectors.hash import HashDetector
from sprayerd.detectors.model.metadata import Role
from sprayerd.detectors.model.model_detector import ModelDetector
from sprayerd.detectors.model.roles import apply_role_options, infer_roles, prompt_for_roles
from sprayerd.detectors.plant_detections import InstanceDetector
from sprayerd.detectors.stems import StemsDetector
from sprayerd.detectors.tiles import TilesDetector
from sprayerd.errors import SprayerError
from sprayerd.evaluation import boxes, hash, maps, stems, tiles
from sprayerd.evaluation.report import EvaluationReport


def evaluate_detector(
    detector: Detector,
    samples: Sequence[LabelledImage],
    m_per_px: float | None = None,
    spray: Sequence[str] = (),
    protect: Sequence[str] = (),
) -> EvaluationReport:
    model_roles = detector.model.roles if isinstance(detector, ModelDetector) else {}
    samples = _normalize_label_case(samples, list(model_roles))
    if isinstance(detector, StemsDetector):
        return stems.evaluate_stems(detector, samples, m_per_px)
    roles = _assign_label_roles(list_classes(samples), model_roles, spray, protect)
    return replace(_dispatch_evaluation(detector, samples, roles, m_per_px), roles=roles)


def _dispatch_evaluation(
    detector: Detector, samples: Sequence[LabelledImage], roles: Mapping[str, Role], m_per_px: float | None
) -> EvaluationReport:
    if isinstance(detector, HashDetector):
        return hash.evaluate_hash(detector, samples, roles)
    if isinstance(detector, TilesDetector):
        return tiles.evaluate_tiles(detector, samples, roles, m_per_px)
    if isinstance(detector, InstanceDetector) and not samples[0].label:
        return boxes.evaluate_boxes(detector, samples, roles, m_per_px)
    return maps.evaluate_maps(detector, samples, roles, m_per_px)


def _assign_label_roles(
    classes: Sequence[str], model_roles: Mapping[str, Role], spray: Sequence[str], protect: Sequence[str]
) -> dict[str, Role]:
    """Return `model_roles`, plus a role for each labelled class that the model lacks."""
    for name, role in model_roles.items():
        if name.casefold() in map(str.casefold, {"spray": protect, "protect": spray}.get(role, [*spray, *protect])):
            raise SprayerError(f"the model gives {name!r} the role {role}; change that with detector.spray or .protect")
    roles = apply_role_options(classes, spray, protect) if spray or protect else infer_roles(classes)
    roles |= model_roles
    roles |= prompt_for_roles([name for name in classes if name not in roles])
    return {name: roles[name] for name in (*classes, *model_roles)}


def _normalize_label_case(samples: Sequence[LabelledImage], classes: Sequence[str]) -> list[LabelledImage]:
    canonical_names = {name.casefold(): name for name in classes}
    return [sample.rename_labels(canonical_names) for sample in samples]
