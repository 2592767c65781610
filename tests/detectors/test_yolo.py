import numpy as np
import onnx
import pytest

from sprayerd.detectors.detector import View
from sprayerd.detectors.model.metadata import ModelInfo
from sprayerd.detectors.model.writer import write_model
from sprayerd.detectors.yolo import YoloExtras, letterbox_image
from sprayerd.errors import SprayerError
from tests.detectors import graphs, harness
from tests.detectors.graphs import open_model, write_yolo_file
from tests.detectors.harness import run_cli, run_cli_json

NAMES = "{0: 'soy', 1: 'weed'}"
FRAME = np.zeros((64, 128, 3), np.uint8)  # halved, then padded with 16 rows above and below
# Centre, size and class scores of: a weed, a weaker duplicate, a coincident crop plant, and a low-confidence weed.
ROWS = np.array(
    [[20, 28, 16, 8, 0, 0.9], [21, 28, 16, 8, 0, 0.8], [20, 28, 16, 8, 0.6, 0], [50, 40, 8, 8, 0, 0.2], *[[0] * 6] * 5]
)
OUTPUTS = {
    "v8": (ROWS.T, {}),
    "v5": (np.insert(ROWS * [1, 1, 1, 1, 1 / 0.9, 1 / 0.9], 4, 0.9, axis=1), {}),
    "final": (np.array([[12, 24, 28, 32, 0.9, 1], [12, 24, 28, 32, 0.6, 0], [0] * 6]), {"end2end": "True"}),
}


def import_model(path, *options):
    run_cli("import", path, "--out", path.with_stem("model"), *options)
    return path.with_stem("model")


@pytest.mark.parametrize("layout", OUTPUTS)
def test_each_layout_decodes_to_the_same_boxes(tmp_path, layout):
    tensor, metadata = OUTPUTS[layout]
    model = import_model(write_yolo_file(tmp_path / "y.onnx", tensor[None], names=NAMES, **metadata))
    harness.save_image(tmp_path / "a.png", FRAME)
    assert run_cli_json("detect", model, tmp_path / "a.png", "--out", tmp_path)["found"] == [
        {"label": "weed", "role": "spray", "probability": 0.9, "box_px": [24, 16, 56, 32]},
        {"label": "soy", "role": "protect", "probability": 0.6, "box_px": [24, 16, 56, 32]},
    ]


def pad_rows(row, row_count=300):
    return np.pad([row], ((0, row_count - 1), (0, 0)))[None]


ONE_CLASS_OUTPUTS = {
    "v10": (pad_rows([12, 24, 28, 32, 0.9, 0]), {"description": "Ultralytics YOLOv10n model"}),
    "final without metadata": (pad_rows([12, 24, 28, 32, 0.9, 0], 100), {}),
    "five final rows": (pad_rows([12, 24, 28, 32, 0.9, 0], 5), {}),
    "rtdetr": (pad_rows([40 / 128, 24 / 64, 32 / 128, 16 / 64, 0.9, 0]), {"head": "RTDETRDecoder"}),
    "v5": (pad_rows([20, 28, 16, 8, 0.9, 1], 252), {}),
    "v8": (pad_rows([20, 28, 16, 8, 0.9], 84).transpose(0, 2, 1), {"head": "v10Detect", "end2end": "False"}),
}


def assert_weed_is_detected(model, tolerance_px=0):
    rows, columns = np.nonzero(open_model(model).detect(FRAME, View(0.002)).target >= 128)
    assert [columns.min(), rows.min(), columns.max(), rows.max()] == pytest.approx([24, 16, 55, 31], abs=tolerance_px)


@pytest.mark.parametrize("layout", ONE_CLASS_OUTPUTS)
def test_a_one_class_file_detects_its_weed(tmp_path, layout):
    tensor, metadata = ONE_CLASS_OUTPUTS[layout]
    assert_weed_is_detected(import_model(write_yolo_file(tmp_path / "y.onnx", tensor, names="['weed']", **metadata)))


@pytest.mark.parametrize("layout", ["v10", "final without metadata", "rtdetr", "v5"])
def test_a_one_class_model_stored_as_v5_detects_its_weed(tmp_path, layout):
    tensor, metadata = ONE_CLASS_OUTPUTS[layout]
    extras = {"layout": "v5", "size_px": [64, 64], "pad_to_px": None, "half": False, "nms_iou": 0.45}
    info = ModelInfo(method="yolo", classes={"weed": "spray"}, threshold=0.25, extras=extras)
    write_model(onnx.load(write_yolo_file(tmp_path / "y.onnx", tensor, **metadata)), info, tmp_path / "model.onnx")
    assert_weed_is_detected(tmp_path / "model.onnx")


def test_a_one_class_end_to_end_segmentation_file_detects_its_weed(tmp_path):
    outputs = pad_rows([12, 24, 28, 32, 0.9, 0, 1]), np.ones((1, 1, 16, 16))
    assert_weed_is_detected(
        import_model(write_yolo_file(tmp_path / "y.onnx", *outputs, names="['weed']")), tolerance_px=1
    )


@pytest.mark.parametrize(
    ("tensor", "metadata", "message"),
    [
        (pad_rows([0.5, 0.5, 0.2, 0.2, 0.9, 0]), {}, "not in pixels"),
        (pad_rows([0.5, 0.5, 0.2, 0.2, 0.9], 84).transpose(0, 2, 1), {}, "not in pixels"),
        (pad_rows([40, 40, 8, 8, 0.9, 0]), {}, "left, top, right, bottom"),
        (pad_rows([12, 24, 28, 32, 0.9, 1]), {}, "class index 1"),
        (pad_rows([12, 24, 28, 32, 0, 0.9]), {}, "not that of YOLO"),
        (pad_rows([0.5, 0.5, 0.2, 0.2, 0.9]), {"description": "Ultralytics rtdetr-l model"}, "RT-DETR"),
    ],
)
def test_an_ambiguous_one_class_output_is_rejected(tmp_path, tensor, metadata, message):
    with pytest.raises(SprayerError, match=rf"y\.onnx.*{message}"):
        import_model(write_yolo_file(tmp_path / "y.onnx", tensor, names="['weed']", **metadata))


def test_a_segmentation_file_sprays_its_mask_and_not_its_box(tmp_path):
    prototypes = np.where(np.arange(16) < 5, 5.0, -5.0) * np.ones((1, 1, 16, 16))
    model = import_model(
        write_yolo_file(tmp_path / "y.onnx", np.insert(ROWS, 6, 1, axis=1).T[None], prototypes, names=NAMES)
    )
    rows, columns = np.nonzero(open_model(model).detect(FRAME, View(0.002)).target >= 128)
    assert [columns.min(), rows.min(), columns.max(), rows.max()] == pytest.approx([24, 16, 39, 31], abs=1)


def test_options_set_names_roles_and_threshold(tmp_path):
    path = write_yolo_file(tmp_path / "y.onnx", ROWS.T[None])
    detector = open_model(import_model(path, "--classes", "kale, dock", "--spray", "dock", "--threshold", 0.1))
    assert detector.model.roles == {"kale": "protect", "dock": "spray"}
    assert detector.detect(FRAME, View(0.002)).target[48, 100] >= 128


def test_high_threshold_does_not_reduce_crop_protection(tmp_path):
    model = import_model(write_yolo_file(tmp_path / "y.onnx", ROWS.T[None], names=NAMES), "--threshold", 0.95)
    result = open_model(model).detect(FRAME, View(0.002))
    assert result.target[24, 40] < 128 <= result.protect[24, 40]


def test_dynamic_input_is_padded_to_stride_multiple():
    frame = letterbox_image(
        np.full((100, 200, 3), (255, 0, 0), np.uint8),
        YoloExtras(layout="v8", size_px=(96, 96), pad_to_px=32, nms_iou=1),
    )
    assert (frame.tensor.shape, frame.origin_px, frame.size_px) == ((1, 3, 64, 96), (0, 8), (96, 48))
    assert frame.tensor[0, :, 8, 0].tolist() == [0, 0, 1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "--classes"),
        ({"names": "{0: 'a', 1: 'weed', 2: 'c'}"}, "not that of YOLO"),
        ({"names": "{0: 'kale', 1: 'dock'}"}, "--spray"),
        ({"names": "{0: 'weed', 1: 'weed'}"}, "duplicate class names"),
        ({"names": "print('x')"}, "cannot be read"),
        ({"names": NAMES, "task": "pose"}, "pose model"),
        ({"names": NAMES, "input_type": "float[8, 3, 64, 64]"}, "batch=1"),
    ],
)
def test_unsupported_file_is_rejected(tmp_path, options, message):
    with pytest.raises(SprayerError, match=message):
        import_model(write_yolo_file(tmp_path / "y.onnx", ROWS.T[None], **options))
    assert not (tmp_path / "model.onnx").exists()


def test_pytorch_and_sprayerd_files_get_specific_errors(tmp_path):
    (tmp_path / "best.pt").write_bytes(b"PK")
    with pytest.raises(SprayerError, match="Export it first"):
        import_model(tmp_path / "best.pt")
    with pytest.raises(SprayerError, match="already a sprayerd model"):
        import_model(graphs.write_tiles_model(tmp_path / "t.onnx"))
