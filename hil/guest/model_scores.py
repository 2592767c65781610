"""Runs each shipped model on the images of an .npz file. The guest runs this as a script, for the host to compare."""

import base64
import io
import sys
from pathlib import Path

import numpy as np

from sprayerd.config.detector import DetectorConfig
from sprayerd.detectors.detector import View
from sprayerd.detectors.factory import list_bundled_models, open_detector

M_PER_PX = 0.002


def compute_scores(images_path):
    """Return each model's target scores, 0 to 255, over all the images."""
    scores = {}
    for name in list_bundled_models():
        detector = open_detector(DetectorConfig(model=name, provider="cpu", threads=1), Path())
        results = [detector.detect(image, View(M_PER_PX)) for image in np.load(images_path).values()]
        scores[name] = np.concatenate([result.target.ravel() for result in results])
    return scores


if __name__ == "__main__":
    np.savez_compressed(buffer := io.BytesIO(), **compute_scores(sys.argv[1]))
    print(base64.b64encode(buffer.getvalue()).decode())
