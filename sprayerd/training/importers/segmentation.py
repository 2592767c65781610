"""Wraps a semantic segmentation ONNX file as a `dense` model."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
import onnx
from numpy.typing import ArrayLike, NDArray
from onnx import TensorProto, helper, numpy_helper

from sprayerd.datasets.class_names import is_ground
from sprayerd.detectors.model.metadata import ModelInfo
from sprayerd.detectors.model.onnx_session import OnnxSession
from sprayerd.detectors.model.roles import assign_roles
from sprayerd.detectors.model.writer import write_model
from sprayerd.errors import SprayerError
from sprayerd.training.settings import TrainingSettings

Normalization = Literal["imagenet", "unit", "signed", "none"]

# The mean and the standard deviation of red, green and blue, in grey levels.
NORMALIZATIONS: dict[Normalization, tuple[ArrayLike, ArrayLike]] = {
    "imagenet": ((123.675, 116.28, 103.53), (58.395, 57.12, 57.375)),
    "unit": (0, 255),
    "signed": (127.5, 127.5),
    "none": (0, 1),
}
DEFAULT_THRESHOLD = 0.5
PROBE_SIZE_PX = (224, 160)  # not square, so that the output's axes are distinguishable
MIN_OPSET, MAX_SIDE_PX = 11, 4096
PREFIX = "sprayerd_"


class InputOptions(NamedTuple):
    normalization: Normalization | None = None
    is_bgr: bool = False
    side_px: int | None = None  # the longer side, for a file that takes any size


class _GraphBuilder:
    def __init__(self, graph: onnx.GraphProto, tensor_name: str) -> None:
        self.tensor_name, self.nodes, self._graph = tensor_name, list[onnx.NodeProto](), graph

    def add_node(self, operator: str, *constants: NDArray[Any], **attributes: Any) -> None:
        """Apply `operator` to the previous node's output."""
        name = f"{self.tensor_name.partition('/')[0]}/{PREFIX}{len(self.nodes)}"
        initializers = [numpy_helper.from_array(array, f"{name}_{index}") for index, array in enumerate(constants)]
        self._graph.initializer.extend(initializers)
        inputs = [self.tensor_name, *(initializer.name for initializer in initializers)]
        self.nodes.append(helper.make_node(operator, inputs, [name], **attributes))
        self.tensor_name = name


def is_segmentation_network(session: OnnxSession) -> bool:
    """A detector's first output is a table of floats, whose shape is not the image's."""
    inputs, output = session.inference_session.get_inputs(), session.inference_session.get_outputs()[0]
    has_image_shape = bool(inputs) and output.shape[1:] in (inputs[0].shape[1:3], inputs[0].shape[2:])
    return len(output.shape) == 4 or (
        len(output.shape) == 3 and ("int" in output.type or (has_image_shape and None not in output.shape[1:]))
    )


def import_segmentation(
    model: onnx.ModelProto,
    session: OnnxSession,
    settings: TrainingSettings,
    classes: Sequence[str],
    threshold: float | None,
    options: InputOptions,
) -> ModelInfo:
    """`classes` names the output's channels or indices, in order. `session` runs `model`, which is modified."""
    if not classes:
        raise SprayerError(f"{session.name} does not name its classes; list them in order: --classes soil,crop,weed")
    if (opset := max(entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx"))) < MIN_OPSET:
        raise SprayerError(f"{session.name} has opset {opset}; export it again with opset {MIN_OPSET} or later")
    plant_names = [name for name in classes if not is_ground(name)]
    roles = assign_roles(plant_names, settings.spray, settings.protect)
    fixed_size_px = _prepend_preprocessing(model, session, options)
    if not (fixed_size_px or options.side_px or settings.m_per_px):
        raise SprayerError(f"{session.name} takes any size; give its training images' --size or --mm-per-px")
    if fixed_size_px and settings.m_per_px:
        raise SprayerError(f"{session.name} takes a fixed size, to which each frame is resized; omit --mm-per-px")
    if options.side_px and settings.m_per_px:
        raise SprayerError("--size and --mm-per-px each set the input's size; give only one")
    probe_session = OnnxSession(model.SerializeToString(), session.name, "cpu")
    noise = np.random.default_rng(0).integers(0, 256, (1, *PROBE_SIZE_PX[::-1], 4), np.uint8)
    outputs = np.concatenate([probe_session.run(image)[0] for image in (noise, noise // 4, noise * 0 + 160)])
    _append_postprocessing(model.graph, outputs, classes, session.name)
    info = ModelInfo(
        method="dense",
        classes=roles,
        input_size=fixed_size_px or ((options.side_px, options.side_px) if options.side_px else None),
        m_per_px=settings.m_per_px,
        threshold=threshold or DEFAULT_THRESHOLD,
        training_data=settings.attribution,
    )
    OnnxSession(model.SerializeToString(), session.name, "cpu").run(noise)
    write_model(model, info, settings.output_path)
    return info


def _prepend_preprocessing(
    model: onnx.ModelProto, session: OnnxSession, options: InputOptions
) -> tuple[int, int] | None:
    """Make the graph take a BGRA frame of any size. Return the network's own width and height, if they are fixed."""
    graph, inputs = model.graph, session.inference_session.get_inputs()
    shape = [length if isinstance(length, int) else 0 for length in inputs[0].shape] if len(inputs) == 1 else []
    if len(shape) != 4 or shape[0] > 1 or 3 not in (shape[1], shape[3]):
        raise SprayerError(f"{session.name} must take one colour image, of shape (1, 3, H, W) or (1, H, W, 3)")
    original = next(value for value in graph.input if value.name == inputs[0].name)
    element_type, is_planar = original.type.tensor_type.elem_type, shape[1] == 3
    height_px, width_px = shape[2:] if is_planar else shape[1:3]
    if max(height_px, width_px) > MAX_SIDE_PX:
        raise SprayerError(f"{session.name} takes {width_px}×{height_px} pixels; the maximum side is {MAX_SIDE_PX}")
    if not (normalization := options.normalization or ("none" if element_type == TensorProto.UINT8 else None)):
        raise SprayerError(
            f"{session.name} does not state how its training scaled the pixels. Give --normalization imagenet "
            "(its mean and deviation), unit (0 to 1), signed (-1 to 1) or none (0 to 255)."
        )
    order = np.s_[:: -1 if options.is_bgr else 1]
    mean, deviation = (np.full(3, values, np.float32)[order, None, None] for values in NORMALIZATIONS[normalization])
    builder = _GraphBuilder(graph, frame_name := f"{PREFIX}frame")
    builder.add_node("Transpose", perm=[0, 3, 1, 2])
    builder.add_node("Gather", np.array([2, 1, 0])[order], axis=1)
    builder.add_node("Cast", to=TensorProto.FLOAT)
    if height_px and width_px:
        unused = np.empty(0, np.float32)
        builder.add_node("Resize", unused, unused, np.array([1, 3, height_px, width_px]), mode="linear")
    builder.add_node("Sub", mean)
    builder.add_node("Div", deviation)
    builder.add_node("Transpose", perm=[0, 1, 2, 3] if is_planar else [0, 2, 3, 1])
    nodes = [
        *builder.nodes,
        helper.make_node("Cast", [builder.tensor_name], [original.name], to=element_type),
        *graph.node,
    ]
    graph.input.remove(original)
    graph.input.insert(0, helper.make_tensor_value_info(frame_name, TensorProto.UINT8, [1, "height", "width", 4]))
    del graph.node[:], graph.output[1:]
    graph.node.extend(nodes)
    return (width_px, height_px) if height_px and width_px else None


def _append_postprocessing(graph: onnx.GraphProto, outputs: NDArray[Any], classes: Sequence[str], name: str) -> None:
    """Make the graph output the probability of soil, then of each plant class. `outputs` are samples of its own."""
    builder, class_count = _GraphBuilder(graph, graph.output[0].name), len(classes)
    is_plant = np.array([not is_ground(class_name) for class_name in classes])
    if np.issubdtype(outputs.dtype, np.integer):
        if outputs.ndim == 4:
            if 1 not in (outputs.shape[1], outputs.shape[3]):
                raise SprayerError(f"{name} outputs integers of shape {outputs.shape[1:]}, not one class index a pixel")
            builder.add_node("Gather", np.array(0), axis=1 if outputs.shape[1] == 1 else 3)
        if is_plant.all() or outputs.max() >= class_count:
            raise SprayerError(f"{name} outputs class indices; --classes must name each from 0, such as soil,crop,weed")
        builder.add_node("Cast", to=TensorProto.INT64)
        builder.add_node("Gather", np.eye(class_count, dtype=np.float32))
        builder.nodes[-1].input.reverse()  # the previous output is the indices
    else:
        if outputs.ndim == 3:  # one class, without a channel axis
            # Unlike Unsqueeze, this is the same in every opset.
            builder.add_node("Gather", np.zeros((1, 1), np.int64), axis=0)
            outputs = outputs[:, None]
        if class_count not in (channel_counts := (outputs.shape[1], outputs.shape[3])):
            raise SprayerError(
                f"{name} outputs {min(channel_counts)} channels, and --classes has {class_count} names; "
                "name each channel in order, such as soil,crop,weed"
            )
        builder.add_node("Cast", to=TensorProto.FLOAT)
        builder.add_node("Transpose", perm=[0, 2, 3, 1] if outputs.shape[1] == class_count else [0, 1, 2, 3])
        if outputs.min() < 0 or outputs.max() > 1:
            builder.add_node("Sigmoid") if is_plant.all() else builder.add_node("Softmax", axis=3)
    plant_columns = np.eye(class_count, dtype=np.float32)[:, is_plant]
    builder.add_node("MatMul", np.column_stack([-plant_columns.sum(axis=1), plant_columns]))
    builder.add_node("Add", np.eye(1 + int(is_plant.sum()), dtype=np.float32)[0])
    builder.add_node("Relu")
    builder.add_node("Transpose", perm=[0, 3, 1, 2])
    graph.node.extend(builder.nodes)
    del graph.output[:]
    graph.output.append(helper.make_tensor_value_info(builder.tensor_name, TensorProto.FLOAT, None))
