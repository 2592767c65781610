import cv2
import numpy as np
import pytest

from sprayerd.datasets.image_sequence import ImageSequence
from sprayerd.errors import SprayerError
from sprayerd.learning.taps import CROP, GROUND, WEED, Tap, read_taps, write_taps

EXPECTED_TAPS = [Tap(0, 10.5, 20, CROP), Tap(1, 30, 40, WEED)]


@pytest.fixture
def photos(tmp_path):
    (tmp_path / "photos").mkdir()
    for name in ("a.jpg", 'b, "é".png'):
        cv2.imwrite(str(tmp_path / "photos" / name), np.zeros((100, 120, 3), np.uint8))
    return ImageSequence(tmp_path / "photos")


@pytest.mark.parametrize(
    "text",
    [
        'image,x,y,class\na.jpg,10.5,20,crop\n"b, ""é"".png",30,40,weed',
        "\ufeffMy taps\r\n\r\nClass; Image ;X;Y;Note\r\nCROP;A.JPG;10,5;20\r\n;;;\r\n"
        'Weeds;b, "é";30.0;40;"dock,\r\nor sorrel"\r\n',
        'image\tx\ty\tclass\n# north\nC:\\photos\\a.jpg\t10.5\t20\tcrop\nb, "é".png\t30\t40\tweed\na\t10.5\t20\tcrop\n',
    ],
)
def test_spreadsheet_variants_give_the_same_taps(tmp_path, photos, text):
    (tmp_path / "taps.csv").write_bytes(text.encode())
    assert read_taps(tmp_path / "taps.csv", photos) == EXPECTED_TAPS


def test_written_taps_are_read_back(tmp_path, photos):
    taps = [*EXPECTED_TAPS, Tap(1, 0, 0, GROUND)]
    write_taps(tmp_path / "taps.csv", taps, photos)
    assert read_taps(tmp_path / "taps.csv", photos) == taps


@pytest.mark.parametrize(
    ("row", "expected_message"),
    [
        ("c.jpg,1,2,weed", "row 4: .*photos has no image named 'c.jpg'"),
        ("a.jpg,121,2,weed", "row 4: the point x=121, y=2 is outside image a.jpg, which is 120×100"),
        ("a.jpg,1,-2,weed", "row 4: the point x=1, y=-2 is outside"),
        ("a.jpg,1,2,crop", "row 2 to 4: no row has the class weed"),
        ("a.jpg,1,2,dock", "row 4: class must be crop, weed or ground, got 'dock'"),
        ("a.jpg,nan,2,weed", "row 4: x must be a number"),
        ("a.jpg,1", "row 4: y must be a number"),
        ('a.jpg,"1,024",2,weed', "row 4: x is '1,024', which is ambiguous"),
        ("a.jpg,1,5,2,weed", "row 4: there are more values than columns"),
        ("a.jpg,5,5,weed", "row 4: the same point is crop in .*row 2"),
    ],
)
def test_an_invalid_row_is_reported(sprayerd, tmp_path, photos, row, expected_message):
    (tmp_path / "taps.csv").write_text(f"image,x,y,class\na.jpg,5,5,crop\n\n{row}\n")
    with pytest.raises(SprayerError, match=expected_message):
        sprayerd("learn", photos.path, "--taps", tmp_path / "taps.csv", "--mm-per-px", 2, "--out", tmp_path / "m.onnx")
    assert not (tmp_path / "m.onnx").exists()
