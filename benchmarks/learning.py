"""`sprayerd learn` from random taps on a labelled data set, beside a simulated pass over its validation images.

    python -m benchmarks.learning DATA [PLANTS.onnx]

DATA holds `train` and `val`. Each image is taken as 1.28 m wide, and a class with "weed" in its name is a weed.
"""

import sys
import tempfile
import time
from pathlib import Path

import cv2
import numpy as np

from sprayerd.datasets.image_sequence import ImageSequence
from sprayerd.datasets.images import read_image
from sprayerd.datasets.reader import read_split
from sprayerd.learning.field_images import MAX_UNTAPPED_IMAGE_COUNT, ImageScale
from sprayerd.learning.learner import Learner, LearningOptions
from sprayerd.learning.taps import CROP, WEED, Tap
from sprayerd.simulation.drive import Drive
from sprayerd.simulation.field import M_PER_PX
from sprayerd.simulation.image_field import WIDTH_PX, load_image_field
from tests.rigs import build_config, build_lanes, simulate_pass

SEED_COUNT, TAPS_PER_CLASS = 5, 15
MIN_PLANT_PX = 100  # 4 cm²
SPEED_MPS = 2.0


def export_photos(split_directory: Path, output_directory: Path) -> dict[int, list[Tap]]:
    """Write an even sample of the images. Return, for each class, a tap on the widest part of each plant."""
    labelled_images, taps = read_split(split_directory).images, {CROP: [], WEED: []}
    for index, labelled_image in enumerate(labelled_images[:: -(-len(labelled_images) // MAX_UNTAPPED_IMAGE_COUNT)]):
        image = read_image(labelled_image.path)
        size_px = WIDTH_PX, round(WIDTH_PX * len(image) / image.shape[1])
        cv2.imwrite(str(output_directory / f"{index:03}.png"), cv2.resize(image, size_px, interpolation=cv2.INTER_AREA))
        for plant in labelled_image.plants:
            mask, class_index = np.zeros(size_px[::-1], np.uint8), WEED if "weed" in plant.label.lower() else CROP
            plant.draw(mask, 1)
            if mask.sum() >= MIN_PLANT_PX:
                x_px, y_px = cv2.minMaxLoc(cv2.distanceTransform(np.pad(mask, 1), cv2.DIST_L2, 3)[1:-1, 1:-1])[3]
                taps[class_index].append(Tap(index, x_px, y_px, class_index))
    return taps


def compare_estimates(data_directory: Path, plant_model: str, directory: Path) -> None:
    candidates = export_photos(data_directory / "train", directory)
    options = LearningOptions(directory, directory / "model.onnx", ImageScale(M_PER_PX), plant_model=plant_model)
    field = load_image_field(data_directory / "val", None, np.inf)
    field.weeds[:] = [pixels for pixels in field.weeds if len(pixels[0]) >= MIN_PLANT_PX]
    tables = {"camera": {"size_px": [640, 480]}, "nozzles": build_lanes(32, 0.04)}
    print("| Seed | Hit | Estimated | Crop wetted | Estimated | Verdict | Time, s |\n|---|---|---|---|---|---|---|")
    for seed in range(SEED_COUNT):
        rng, start_s = np.random.default_rng(seed), time.monotonic()
        taps = [group[index] for group in candidates.values() for index in rng.permutation(len(group))[:TAPS_PER_CLASS]]
        result = Learner(options, ImageSequence(directory), taps, lambda text: None).learn_model(taps)
        elapsed_s = time.monotonic() - start_s
        config = build_config(detector={"model": result.model}, **tables)
        score = simulate_pass(field, Drive.from_length(field.length_m + 0.5, ((0, SPEED_MPS),)), config).score
        print(
            f"| {seed} | {score.hit_pct:.1f}% | {result.hit_pct}% | {score.crop_wetted_pct:.1f}% | "
            f"{result.crop_wetted_pct}% | {result.verdict} | {elapsed_s:.0f} |",
            flush=True,
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        compare_estimates(Path(sys.argv[1]), (sys.argv[2:] or ["plants"])[0], Path(temporary_directory))
