import cv2
import numpy as np
import pytest
from PIL import ExifTags, Image

from sprayerd.datasets.image_sequence import ImageSequence
from sprayerd.errors import SprayerError


def test_a_directory_yields_upright_heic_and_jpeg_images(tmp_path):
    pixels = np.zeros((64, 96, 3), np.uint8)
    pixels[:, :48, 0] = 255  # red on the left, which orientation 6 rotates to the top
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    for name in ("IMG_1.HEIC", "IMG_2.jpg"):
        Image.fromarray(pixels).save(tmp_path / name, exif=exif.tobytes())
    (tmp_path / "._IMG_1.HEIC").write_bytes(b"resource fork")
    (tmp_path / "taps.csv").touch()
    sequence = ImageSequence(tmp_path)
    assert sequence.names == ["IMG_1.HEIC", "IMG_2.jpg"]
    for _, image in [*sequence.read_images([0, 1]), *ImageSequence(tmp_path / "IMG_1.HEIC").read_images([0])]:
        assert image.shape == (96, 64, 3)
        assert image[10, 32, 2] > 240 > 15 > image[86, 32, 2]


@pytest.mark.parametrize(("name", "codec"), [("pass.mp4", "mp4v"), ("pass.avi", "MJPG")])
def test_a_video_yields_the_requested_frames(tmp_path, name, codec):
    writer = cv2.VideoWriter(str(tmp_path / name), cv2.VideoWriter_fourcc(*codec), 30, (64, 48))
    for index in range(20):
        writer.write(np.full((48, 64, 3), 12 * index, np.uint8))
    writer.release()
    sequence = ImageSequence(tmp_path / name)
    assert sequence.sample_indices(4) == [2, 7, 12, 17]
    assert sequence.sample_indices(100) == list(range(20))
    levels = [(index, round(image.mean() / 12)) for index, image in sequence.read_images([19, 0, 7, 7])]
    assert levels == [(0, 0), (7, 7), (19, 19)]


@pytest.mark.parametrize("name", ["broken.mov", "broken.heic"])
def test_an_undecodable_file_is_reported(tmp_path, name):
    (tmp_path / name).write_bytes(b"\0\0\0\x18ftypheic" + bytes(100))
    with pytest.raises(SprayerError, match=name):
        list(ImageSequence(tmp_path / name).read_images([0]))


def test_an_empty_or_missing_directory_is_an_error(tmp_path):
    with pytest.raises(SprayerError, match="contains no images"):
        ImageSequence(tmp_path)
    with pytest.raises(SprayerError, match="no file or directory"):
        ImageSequence(tmp_path / "missing")
