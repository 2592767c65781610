"""A small separate network that gives the field descriptor, for models whose own graph has none."""

import base64

import cv2
import numpy as np

from sprayerd.detectors.detector import Image, resize_image
from sprayerd.detectors.model.field_summary import Descriptor
from sprayerd.detectors.model.onnx_session import OnnxSession
from sprayerd.errors import SprayerError

ENCODER_KEY = "sprayerd.field_encoder"  # optional metadata entry: the encoder's graph in base64
LONGER_SIDE_PX = 320


def resize_for_encoder(image: Image) -> Image:
    scale_factor = LONGER_SIDE_PX / max(image.shape[:2])
    height, width = (max(1, round(side * scale_factor)) for side in image.shape[:2])
    return np.asarray(resize_image(image, width, height), np.uint8)


class FieldEncoder:
    def __init__(self, graph_base64: str, model_name: str) -> None:
        try:
            graph = base64.b64decode(graph_base64)
        except ValueError as error:
            raise SprayerError(f"{model_name} has a corrupt field encoder: {error}") from error
        self._session = OnnxSession(graph, f"the field encoder of {model_name}", "cpu", 1)

    def describe_field(self, image: Image) -> Descriptor:
        return self._session.run(cv2.cvtColor(resize_for_encoder(image), cv2.COLOR_BGR2BGRA)[None])[0].ravel()
