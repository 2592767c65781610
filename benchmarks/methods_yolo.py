"""Whether an imported YOLO file gives the boxes and masks that Ultralytics gives for it.

    python -m benchmarks.methods_yolo PEER_PYTHON PHOTOS OUT

PEER_PYTHON is the interpreter of an environment that has ultralytics and onnxruntime, and optionally yolov5.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import cv2
import numpy as np

from sprayerd.datasets.directory import collect_image_paths
from sprayerd.datasets.images import read_image
from sprayerd.detectors.detector import View
from sprayerd.detectors.model.model_detector import Model
from sprayerd.detectors.yolo import YoloDetector, letterbox_image
from sprayerd.training.importers.dispatch import import_network
from sprayerd.training.importers.segmentation import InputOptions
from sprayerd.training.settings import TrainingSettings

SIZES_PX = ((640, 640), (640, 480), (1920, 1080), (333, 517), (200, 151), (1001, 700))
CONFIDENCE = 0.25


def compare_detections(peer_results_path: Path) -> dict[str, object]:
    model = peer_results_path.with_suffix(".imported")
    import_network(TrainingSettings(peer_results_path.with_suffix(".onnx"), model), [], CONFIDENCE, InputOptions())
    detector = YoloDetector(Model(model))
    our_count = peer_count = 0
    errors_px, confidence_errors, mask_ious = [], [], []
    for path, rows in json.loads(peer_results_path.read_text()).items():
        image, boxes = read_image(Path(path)), np.reshape(rows, (-1, 6))
        masks_path = peer_results_path.with_name(f"{peer_results_path.stem}-{Path(path).stem}.npy")
        masks = np.load(masks_path) if masks_path.exists() else None
        detections = detector.detect_plants(image, View(0.002), CONFIDENCE)
        # A box that lies wholly in the padding has no area, and nothing to spray.
        our_count, peer_count = (
            our_count + len(detections),
            peer_count + int((boxes[:, 2:4] > boxes[:, :2]).all(1).sum()),
        )
        for detection in detections:
            errors = np.abs(boxes[:, :4] - np.multiply(detection.plant.box, image.shape[1::-1] * 2)).max(1)
            errors[boxes[:, 5] != list(detector.model.roles).index(detection.plant.label)] = np.inf
            errors_px.append(errors.min())
            confidence_errors.append(abs(boxes[errors.argmin(), 4] - detection.probability))
            if masks is not None:
                _, (left, top), (width, height) = letterbox_image(image, detector.extras)
                mask, peer = np.zeros((height, width), np.uint8), masks[errors.argmin(), top:, left:][:height, :width]
                detection.plant.draw(mask, 1)
                mask_ious.append((peer & (mask > 0)).sum() / (peer | (mask > 0)).sum())
    metrics = {
        "theirs": peer_count,
        "ours": our_count,
        "worst_px": max(errors_px),
        "worst_confidence": max(confidence_errors),
    }
    return metrics | ({"mean_mask_iou": np.mean(mask_ious)} if mask_ious else {})


def main(peer_python: str, images: Path, output_directory: Path) -> None:
    output_directory.mkdir(parents=True, exist_ok=True)
    paths = [str(output_directory / f"{width}x{height}.png") for width, height in SIZES_PX]
    for path, size_px, source in zip(paths, SIZES_PX, collect_image_paths([images])[::10], strict=False):
        cv2.imwrite(path, cv2.resize(read_image(source), size_px))
    offline = {
        "YOLO_OFFLINE": "1",
        "YOLO_AUTOINSTALL": "false",
        "YOLO_CONFIG_DIR": str(output_directory),
        "YOLO_VERBOSE": "false",
    }
    peer = Path(__file__).with_name("methods_yolo_peer.py")
    subprocess.run(
        [peer_python, peer, output_directory, *paths], check=True, env=os.environ | offline, stdout=sys.stderr
    )
    for peer_results_path in sorted(output_directory.glob("*.json")):
        print(peer_results_path.stem, json.dumps(compare_detections(peer_results_path)))


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3]))
