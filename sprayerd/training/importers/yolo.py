"""Conversion of a YOLO ONNX file to a model file."""

import ast
from collections.abc import Sequence

import onnx

from sprayerd.detectors.model.metadata import ModelInfo
from sprayerd.detectors.model.onnx_session import OnnxSession
from sprayerd.detectors.model.roles import assign_roles
from sprayerd.detectors.model.writer import write_model
from sprayerd.detectors.yolo import YoloExtras, probe_layout
from sprayerd.detectors.yolo_layout import Layout
from sprayerd.errors import SprayerError
from sprayerd.training.settings import TrainingSettings

DEFAULT_THRESHOLD = 0.25
DEFAULT_SIDE_PX = 640
DEFAULT_STRIDE_PX = 32
MAX_SIDE_PX = 4096
NMS_IOUS: dict[Layout, float] = {"v5": 0.45, "v8": 0.7, "final": 1, "rtdetr": 1}  # each family's own default


def import_yolo(
    model: onnx.ModelProto,
    session: OnnxSession,
    settings: TrainingSettings,
    classes: Sequence[str],
    threshold: float | None,
    side_px: int | None,
) -> ModelInfo:
    """`session` runs `model`. `classes` and `side_px` override its metadata."""
    if (task := session.metadata.get("task", "detect")) not in ("detect", "segment"):
        raise SprayerError(f"{session.name} is a YOLO {task} model; only detect and segment models can be imported")
    try:
        names = list(classes) or _read_class_names(session)
        extras = _infer_extras(session, len(names), side_px)
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError) as error:
        raise SprayerError(f"{session.name} has metadata that cannot be read: {error}") from error
    if len(set(names)) < len(names):
        raise SprayerError(f"{session.name} has duplicate class names; give unique names with --classes")
    info = ModelInfo(
        method="yolo",
        classes=assign_roles(names, settings.spray, settings.protect),
        input_size=extras.size_px,
        threshold=threshold or DEFAULT_THRESHOLD,
        training_data=settings.attribution,
        extras=extras.model_dump(),
    )
    write_model(model, info, settings.output_path)
    return info


def _read_class_names(session: OnnxSession) -> list[str]:
    if "names" not in session.metadata:
        raise SprayerError(f"{session.name} does not name its classes; list them in order: --classes crop,weed")
    names = ast.literal_eval(session.metadata["names"])
    return [str(name) for name in ([names[key] for key in sorted(names)] if isinstance(names, dict) else names)]


def _infer_extras(session: OnnxSession, class_count: int, side_px: int | None) -> YoloExtras:
    inputs = session.inference_session.get_inputs()
    # A dynamic dimension has a name instead of an integer.
    shape = [length if isinstance(length, int) else 0 for length in inputs[0].shape] if len(inputs) == 1 else []
    if len(shape) != 4 or shape[0] not in (1, 0) or shape[1] not in (3, 0):
        raise SprayerError(f"{session.name} does not take one colour image, as a YOLO export with batch=1 does")
    trained_px = ast.literal_eval(session.metadata.get("imgsz", "None")) or (DEFAULT_SIDE_PX, DEFAULT_SIDE_PX)
    height, width = shape[2:] if all(shape[2:]) else (side_px, side_px) if side_px else trained_px
    if not 0 < min(width, height) <= max(width, height) <= MAX_SIDE_PX:
        raise SprayerError(f"{session.name} takes {width}×{height} pixels; the maximum side is {MAX_SIDE_PX}")
    extras = YoloExtras(
        layout="v8",
        size_px=(width, height),
        pad_to_px=None if all(shape[2:]) else int(session.metadata.get("stride", DEFAULT_STRIDE_PX)),
        half=inputs[0].type == "tensor(float16)",
        nms_iou=1,
    )
    layout = probe_layout(session, extras, class_count)
    return extras.model_copy(update={"layout": layout, "nms_iou": NMS_IOUS[layout]})
