"""The gallery search, `tiles` in one pass against GoogLeNet cell by cell, and any other models' time for a frame.

    python -m benchmarks.methods_speed PHOTO GOOGLENET.onnx [MODEL...]

GOOGLENET.onnx comes from `sprayerd train tiles --paper`; its weights do not change its speed. One thread is used.
"""

import sys
import time
from collections.abc import Callable
from pathlib import Path

import cv2
import numpy as np

from sprayerd.config.detector import DetectorConfig, HashConfig
from sprayerd.datasets.images import read_image
from sprayerd.detectors.detector import Image, View
from sprayerd.detectors.factory import open_detector
from sprayerd.detectors.gallery import Gallery
from sprayerd.detectors.plant_detections import resize_to

ENTRY_COUNT = 100_000
VIEW = View(0.002)


def measure_times_ms(work: Callable[[int], object], runs: int) -> list[float]:
    """The median and the 99th percentile, after one run to warm up."""
    durations_s = []
    for run in range(runs + 1):
        start_s = time.perf_counter()
        work(run)
        durations_s.append(time.perf_counter() - start_s)
    return [round(1000 * float(value), 2) for value in np.percentile(durations_s[1:], (50, 99))]


def measure_query_ms(bits: int) -> list[float]:
    rng = np.random.default_rng(0)
    features = rng.standard_normal((ENTRY_COUNT, 256), np.float32)
    codes = rng.integers(0, 256, (ENTRY_COUNT, bits // 8), np.uint8)
    gallery, config = Gallery.from_features(features, codes, rng.integers(0, 8, ENTRY_COUNT).tolist()), HashConfig()
    return measure_times_ms(lambda run: gallery.find_best_match(features[run], codes[run], config), 300 if bits else 3)


def measure_frame_ms(model: str, frame: Image, runs: int) -> float:
    detector = open_detector(DetectorConfig(model=model, provider="cpu", threads=1), Path())
    return measure_times_ms(lambda _: detector.detect(frame, VIEW), runs)[0]


def main(image_path: str, googlenet: str, *others: str) -> None:
    cv2.setNumThreads(1)
    for bits in (0, 48, 64, 128, 256):
        print(f"query of {ENTRY_COUNT:,} entries, {bits} bits: median and 99th percentile {measure_query_ms(bits)} ms")
    image = read_image(Path(image_path))
    one_pass, by_cell = (
        measure_frame_ms(model, resize_to(image, (1920, 1080)), runs) for model, runs in (("turf", 30), (googlenet, 3))
    )
    print(f"1920×1080: turf {one_pass} ms, GoogLeNet on 40 cells {by_cell} ms, ratio {by_cell / one_pass:.0f}")
    for model in ("turf", *others):
        print(f"640×480: {model} {measure_frame_ms(model, resize_to(image, (640, 480)), 15)} ms")


if __name__ == "__main__":
    main(*sys.argv[1:])
