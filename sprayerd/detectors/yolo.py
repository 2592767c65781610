"""`yolo`: an externally trained detection or segmentation network, converted by `sprayerd import`."""

from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, Field

from sprayerd.datasets.annotations import PlantAnnotation
from sprayerd.detectors.detector import Image, View
from sprayerd.detectors.model.model_detector import Model
from sprayerd.detectors.model.onnx_session import OnnxSession
from sprayerd.detectors.non_maximum_suppression import suppress_non_maxima
from sprayerd.detectors.plant_detections import InstanceDetector, PlantDetection, read_extras
from sprayerd.detectors.yolo_layout import Layout, identify_layout
from sprayerd.errors import SprayerError

PADDING_BGR = (114, 114, 114)
MAX_DETECTION_COUNT = 300
MAX_CANDIDATE_COUNT = 10_000
CLASS_OFFSET_PX = 20_000.0
DETECTION_LAYOUTS = ("final", "rtdetr")  # need no NMS


class YoloExtras(BaseModel):
    layout: Layout
    size_px: tuple[int, int]  # width, height
    pad_to_px: int | None = Field(None, ge=1)  # the stride of a network with a dynamic input size
    half: bool = False
    nms_iou: float = Field(gt=0, le=1)


class LetterboxedImage(NamedTuple):
    tensor: NDArray[np.floating]
    origin_px: tuple[int, int]  # of the frame inside the padding
    size_px: tuple[int, int]


def letterbox_image(image: Image, extras: YoloExtras) -> LetterboxedImage:
    """Resize to fit and pad with grey, as in YOLO training; for RT-DETR, resize to fill."""
    frame_px = np.array(image.shape[1::-1])
    width, height = np.maximum(1, np.round(frame_px * np.min(extras.size_px / frame_px))).astype(int).tolist()
    if extras.layout == "rtdetr":
        width, height = extras.size_px
    padding_px = np.subtract(extras.size_px, (width, height))
    padding_px = padding_px % extras.pad_to_px if extras.pad_to_px else padding_px
    (left, top), (right, bottom) = (padding_px // 2).tolist(), (padding_px - padding_px // 2).tolist()
    padded = cv2.copyMakeBorder(
        cv2.resize(image, (width, height)), top, bottom, left, right, cv2.BORDER_CONSTANT, value=PADDING_BGR
    )
    tensor = np.stack(cv2.split(padded)[::-1])[None] / np.float32(255)
    return LetterboxedImage(tensor.astype(np.float16) if extras.half else tensor, (left, top), (width, height))


def probe_layout(session: OnnxSession, extras: YoloExtras, class_count: int) -> Layout:
    blank_image = np.zeros((*extras.size_px[::-1], 3), np.uint8)
    return identify_layout(session, letterbox_image(blank_image, extras).tensor, class_count)


class YoloDetector(InstanceDetector):
    def __init__(self, model: Model) -> None:
        super().__init__(model)
        self.extras = read_extras(model, YoloExtras)
        if self.extras.layout == "v5" and len(model.roles) == 1:
            # Earlier releases stored "v5" for any one-class output of six columns, which then scored 0 everywhere.
            self.extras.layout = probe_layout(model.session, self.extras, 1)

    def detect_plants(self, image: Image, view: View, min_probability: float) -> list[PlantDetection]:
        frame = letterbox_image(image, self.extras)
        table, *extra_outputs = self.model.session.run(frame.tensor)
        prototypes = extra_outputs[0][0].astype(np.float32) if extra_outputs and extra_outputs[0].ndim == 4 else None
        boxes_px, scores, labels, coefficients = self._decode_candidates(table[0].astype(np.float32), min_probability)
        selected_indices = list(range(len(scores)))
        if self.extras.layout not in DETECTION_LAYOUTS:
            # Offsetting the boxes by class makes NMS per class, so a weed cannot suppress an overlapping crop plant.
            selected_indices = suppress_non_maxima(
                boxes_px + labels[:, None] * CLASS_OFFSET_PX, scores, min_probability, self.extras.nms_iou
            )
        class_names, detections = list(self.model.roles), []
        for index in selected_indices[:MAX_DETECTION_COUNT]:
            corners = (boxes_px[index] - frame.origin_px * 2) / (frame.size_px * 2)
            plant: PlantAnnotation | None = PlantAnnotation.from_box(class_names[labels[index]], corners.tolist())
            if plant and plant.has_area and prototypes is not None:
                plant = _add_mask_outline(plant, coefficients[index], prototypes, frame)
            if plant and plant.has_area:
                detections.append(PlantDetection(plant, float(scores[index])))
        return detections

    def _decode_candidates(
        self, table: NDArray[np.float32], min_probability: float
    ) -> tuple[NDArray[np.floating], NDArray[np.float32], NDArray[np.int64], NDArray[np.float32]]:
        """Return corners, scores, class indices and mask coefficients in descending score order."""
        layout, class_count = self.extras.layout, len(self.model.roles)
        table = table.T if layout == "v8" else table
        class_column = 5 if layout == "v5" else 4
        class_scores = table[:, class_column : class_column + (1 if layout in DETECTION_LAYOUTS else class_count)]
        scores = class_scores.max(1) * (table[:, 4] if layout == "v5" else 1)
        row_indices = np.flatnonzero(scores > min_probability)
        row_indices = row_indices[np.argsort(-scores[row_indices], kind="stable")[:MAX_CANDIDATE_COUNT]]
        table = table[row_indices]
        corners = table[:, :4]
        if layout != "final":
            corners = np.hstack([table[:, :2] - table[:, 2:4] / 2, table[:, :2] + table[:, 2:4] / 2])
        if layout in DETECTION_LAYOUTS:
            labels = table[:, 5].astype(np.int64)
            if invalid_labels := set(labels.tolist()) - set(range(class_count)):
                raise SprayerError(
                    f"{self.model.path.name} returned class index {max(invalid_labels)} but has {class_count} "
                    "class names; import it again with all of them in --classes"
                )
            scale = np.array(self.extras.size_px * 2 if layout == "rtdetr" else 1)
            return corners * scale, scores[row_indices], labels, table[:, 6:]
        return corners, scores[row_indices], class_scores[row_indices].argmax(1), table[:, class_column + class_count :]


def _add_mask_outline(
    plant: PlantAnnotation, coefficients: NDArray[np.float32], prototypes: NDArray[np.float32], frame: LetterboxedImage
) -> PlantAnnotation | None:
    """Evaluate the mask within `plant.box` only; return None if it is empty."""
    start_px, end_px = np.ceil(np.reshape(plant.box, (2, 2)) * frame.size_px).astype(int)
    if (end_px <= start_px).any():
        return None
    prototype_scale = prototypes.shape[2] / frame.tensor.shape[3]
    prototype_origin = (start_px + frame.origin_px + 0.5) * prototype_scale - 0.5
    left, top = np.maximum(0, np.floor(prototype_origin)).astype(int)
    right, bottom = np.ceil((end_px + frame.origin_px) * prototype_scale + 1).astype(int)
    logits = np.einsum("k,kyx->yx", coefficients, prototypes[:, top:bottom, left:right])
    box_to_prototype = np.array(
        [[prototype_scale, 0, prototype_origin[0] - left], [0, prototype_scale, prototype_origin[1] - top]]
    )
    flags, size_px = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP, (end_px - start_px).tolist()
    box_logits = cv2.warpAffine(logits, box_to_prototype, size_px, flags=flags, borderMode=cv2.BORDER_REPLICATE)
    mask = (box_logits > 0).astype(np.uint8)
    if not mask.any():
        return None
    outline = PlantAnnotation.from_mask("", mask, tuple(start_px.tolist()), frame.size_px).outline
    return PlantAnnotation(plant.label, plant.box, outline)


create_detector = YoloDetector
