"""`sprayerd import` of semantic segmentation networks whose answers depend on the exact preprocessing."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import sprayerd
from sprayerd.errors import SprayerError
from sprayerd.training.importers.segmentation import NORMALIZATIONS
from tests.detectors.harness import run_cli

COLOURS_RGB = {"crop": (60, 150, 70), "soil": (130, 105, 80), "weed": (110, 170, 40)}


def write_network(path, names, *, normalization="imagenet", is_planar=True, size_px=None, head="logits", opset=17):
    """Each logit is the negated squared distance from its class's colour."""
    mean, deviation = NORMALIZATIONS[normalization]
    colours = np.array([COLOURS_RGB[name] for name in ("soil", *names)], np.float32)
    weights = 2 * colours * deviation / 300
    biases = (2 * colours * mean - colours**2).sum(axis=1) / 300
    constants = {"weights": (weights[1:] - weights[0]).T, "biases": biases[1:] - biases[0]}
    steps = [("Transpose", [], {"perm": [0, 2, 3, 1]})] * is_planar + [
        ("MatMul", ["weights"], {}),
        ("Add", ["biases"], {}),
    ]
    steps += {"softmax": [("Softmax", [], {"axis": 3})], "argmax": [("ArgMax", [], {"axis": 3, "keepdims": 0})]}.get(
        head, []
    )
    steps += [("Transpose", [], {"perm": [0, 3, 1, 2]})] * (is_planar and head != "argmax")
    steps += [("ReduceMax", [], {"axes": [1], "keepdims": 0})] * (head == "squeezed")
    nodes = [
        helper.make_node(operator, [f"t{index}", *inputs], [f"t{index + 1}"], **attributes)
        for index, (operator, inputs, attributes) in enumerate(steps)
    ]
    sides = size_px or ["rows", "columns"]
    graph = helper.make_graph(
        nodes,
        "network",
        [helper.make_tensor_value_info("t0", TensorProto.FLOAT, [1, 3, *sides] if is_planar else [1, *sides, 3])],
        [
            helper.make_tensor_value_info(
                f"t{len(steps)}", TensorProto.INT64 if head == "argmax" else TensorProto.FLOAT, None
            )
        ],
        [numpy_helper.from_array(np.float32(values), name) for name, values in constants.items()],
    )
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=9), path)
    return path


@pytest.mark.parametrize(
    ("names", "network"),
    [
        ("soil crop weed", {}),
        ("weed soil crop", {"size_px": [256, 256], "normalization": "unit", "opset": 11}),
        ("crop weed soil", {"is_planar": False, "normalization": "signed", "head": "softmax"}),
        ("soil crop weed", {"size_px": [160, 224], "normalization": "none", "head": "argmax"}),
        ("weed", {"opset": 21}),
        ("weed", {"head": "squeezed"}),
        ("weed", {"head": "squeezed", "size_px": [256, 256], "opset": 11}),
    ],
)
def test_each_layout_marks_the_plants_where_they_are(tmp_path, names, network):
    names = names.split()
    path = write_network(tmp_path / "network.onnx", names, **network)
    options = ["--normalization", network.get("normalization", "imagenet"), "--classes", ",".join(names)]
    run_cli("import", path, "--out", tmp_path / "m.onnx", *options, *["--size", 320] * ("size_px" not in network))
    image, (weed_mask, crop_mask) = (
        np.full((480, 640, 3), COLOURS_RGB["soil"][::-1], np.uint8),
        np.zeros((2, 480, 640), bool),
    )
    weed_mask[40:140, 400:600], crop_mask[300:440, 60:200] = True, "crop" in names
    image[weed_mask], image[crop_mask] = COLOURS_RGB["weed"][::-1], COLOURS_RGB["crop"][::-1]
    detection = sprayerd.load_detector(tmp_path / "m.onnx").detect(image)
    assert np.sum(detection.target_mask != weed_mask) < 0.08 * weed_mask.sum()
    assert np.sum(detection.protect_mask != crop_mask) <= 0.08 * crop_mask.sum()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--classes soil,crop,weed --size 320", "--normalization imagenet"),
        ("--normalization unit --size 320", "--classes soil,crop,weed"),
        ("--normalization unit --classes crop,weed --size 320", "outputs 3 channels, and --classes has 2 names"),
        ("--normalization unit --classes soil,crop,weed", "--size or --mm-per-px"),
        ("--normalization unit --classes soil,crop,weed --size 320 --mm-per-px 2", "give only one"),
    ],
)
def test_missing_or_conflicting_import_options_are_rejected(tmp_path, options, message):
    path = write_network(tmp_path / "network.onnx", ["soil", "crop", "weed"])
    with pytest.raises(SprayerError, match=message):
        run_cli("import", path, "--out", tmp_path / "m.onnx", *options.split())
    assert not (tmp_path / "m.onnx").exists()


def test_external_weights_are_embedded_and_the_source_is_never_overwritten(tmp_path):
    path = write_network(tmp_path / "network.onnx", ["soil", "weed"], size_px=[64, 64])
    onnx.save(onnx.load(path), path, save_as_external_data=True, location="network.onnx.data", size_threshold=0)
    arguments = "import", path, "--normalization", "imagenet", "--classes", "soil,weed", "--out"
    with pytest.raises(SprayerError, match="would overwrite"):
        run_cli(*arguments, path)
    run_cli(*arguments, tmp_path / "m.onnx")
    (tmp_path / "network.onnx.data").unlink()
    image = np.full((64, 64, 3), COLOURS_RGB["weed"][::-1], np.uint8)
    assert sprayerd.load_detector(tmp_path / "m.onnx").detect(image).target_mask.all()
    with pytest.raises(SprayerError, match=r"network\.onnx\.data"):
        run_cli(*arguments, tmp_path / "m.onnx")
