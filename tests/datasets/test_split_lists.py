"""`sprayerd split`."""

import cv2
import numpy as np
import pytest

from sprayerd.datasets.reader import read_dataset, read_split
from sprayerd.datasets.split_lists.matching import LIST_DIRECTORY, apply_split_list, write_split_list
from sprayerd.errors import SprayerError


def write_images(directory, names, size_px, seeds):
    directory.mkdir(parents=True)
    (directory / "classes.txt").write_text("weed\n")
    for name, seed in zip(names, seeds, strict=True):
        pixels = np.random.default_rng(seed).integers(0, 256, (12, 12, 3), np.uint8)
        cv2.imwrite(str(directory / f"{name}.jpg"), cv2.resize(pixels, size_px, interpolation=cv2.INTER_CUBIC))
        (directory / f"{name}.txt").write_text(f"0 {0.3 + seed / 100} 0.5 0.2 0.2\n")
    return directory


@pytest.fixture
def list_path(tmp_path):
    images = read_split(write_images(tmp_path / "original", "abcdef", (96, 96), range(6))).images
    write_split_list({"train": images[:4], "val": images[4:]}, tmp_path / "list.csv")
    return tmp_path / "list.csv"


def test_renamed_and_resized_images_get_their_split_and_labels(tmp_path, list_path):
    download = write_images(tmp_path / "download/test", "uvwxyz", (320, 200), [5, 9, 3, 2, 1, 4])
    assert apply_split_list(list_path, download.parent, tmp_path / "out") == {"train": 3, "val": 2, "missing": ["a"]}
    dataset = read_dataset(tmp_path / "out")
    assert [image.path.name for image in dataset.val] == ["e.jpg", "f.jpg"]
    assert [image.plants[0].box[0] for image in dataset.val] == pytest.approx([0.24, 0.25], abs=1e-4)
    with pytest.raises(SprayerError, match="is not empty"):
        apply_split_list(list_path, download, tmp_path / "out")


def test_another_data_set_is_rejected(tmp_path, list_path):
    with pytest.raises(SprayerError, match="holds 0 of the 6 images"):
        apply_split_list(list_path, write_images(tmp_path / "other", "ab", (96, 96), [20, 21]), tmp_path / "out")


def test_the_shipped_list_reproduces_its_splits(tmp_path, shared):
    result = apply_split_list(LIST_DIRECTORY / "beans.csv", shared / "data/beans", tmp_path / "out")
    assert result == {"train": 66, "val": 31, "missing": []}
    original, copy = (read_split(root / "val").images[7] for root in (shared / "data/beans", tmp_path / "out"))
    class_maps = [image.render_class_map(["bean", "weed"], (1023, 540)) for image in (original, copy)]
    assert np.mean(class_maps[0] != class_maps[1]) < 1e-4 < class_maps[0].mean()
