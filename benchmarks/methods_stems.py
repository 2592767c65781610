"""`stems` with each rule and each way of thresholding, on drawn side views and on real, oblique photographs.

    python -m benchmarks.methods_stems MODEL SIDE_VIEWS/val [MAIZE_ROWS]

SIDE_VIEWS comes from methods_side_views.py. MAIZE_ROWS holds the photographs of Yang et al. (2023),
github.com/WoodratTradeCo/crop-rows-detection; methods_maize_rows.csv has their near plants, model-labelled.
"""

import csv
import sys
from pathlib import Path

import numpy as np

from sprayerd.config.detector import DetectorConfig, StemsConfig
from sprayerd.datasets.annotations import PlantAnnotation
from sprayerd.datasets.images import read_image
from sprayerd.datasets.reader import read_split
from sprayerd.detectors.detector import View
from sprayerd.detectors.model.model_detector import Model
from sprayerd.detectors.plant_detections import Stem
from sprayerd.detectors.stems import StemsDetector
from sprayerd.detectors.stems.quadtree import binarise_by_blocks, binarise_by_otsu
from sprayerd.detectors.stems.stem_lines import find_stem
from sprayerd.evaluation.stems import evaluate_stems

TOLERANCE = 0.1  # of the plant's height, sideways at the foot; the labels are no finer
WINDOW = np.array([-1.1, -1.2, 1.1, 0.2])  # around a foot, in plant heights: framed like a drawn side view


def score_near_plants(detector: StemsDetector, directory: Path) -> dict[str, int]:
    def is_correct(stem: Stem | None, left_px: int, width_px: int) -> bool:
        return stem is not None and abs(left_px + stem.base[0] * width_px - foot_x) <= TOLERANCE * height_px

    counts = {"plants": 0, "right in the labelled box": 0, "right with the model's box": 0}
    with Path(__file__).with_name("methods_maize_rows.csv").open() as file:
        for name, *numbers in list(csv.reader(file))[1:]:
            image, (*box_px, foot_x) = read_image(directory / name), map(int, numbers)
            height_px, size_px = box_px[3] - box_px[1], image.shape[1::-1] * 2
            box = PlantAnnotation.from_box("", np.divide(box_px, size_px).tolist()).box
            left, top, right, bottom = ((foot_x, box_px[3]) * 2 + WINDOW * height_px).clip(0, size_px).astype(int)
            detections = detector.detect_plants(
                image[top:bottom, left:right], View(0.002), detector.model.info.threshold
            )
            counts["plants"] += 1
            counts["right in the labelled box"] += is_correct(
                find_stem(image, box, detector.use_paper_rule, detector.binarise), 0, size_px[0]
            )
            counts["right with the model's box"] += any(
                is_correct(detection.stem, left, right - left) for detection in detections
            )
    return counts


def main(model: Path, synthetic_directory: Path, real_directory: Path | None = None) -> None:
    images = read_split(synthetic_directory).images
    for config in (StemsConfig(rule="line"), StemsConfig(rule="paper")):
        for binarise in (binarise_by_blocks, binarise_by_otsu):
            detector = StemsDetector(Model(model, DetectorConfig(model=str(model), stems=config)), binarise)
            print(config.rule, binarise.__name__, evaluate_stems(detector, images).metrics, flush=True)
            if real_directory:
                print("  real:", score_near_plants(detector, real_directory))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
