"""Appends nodes to an ONNX graph."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper, numpy_helper

OPSET_VERSION, IR_VERSION = 17, 8

Operand = str | NDArray[Any]  # a tensor's name, or a constant


class GraphBuilder:
    def __init__(self, model: onnx.ModelProto) -> None:
        self.model, self._graph = model, model.graph

    @classmethod
    def from_input(cls, name: str, element_type: int, shape: Sequence[int | str] | None, *domains: str) -> Self:
        graph = helper.make_graph([], "learning", [helper.make_tensor_value_info(name, element_type, shape)], [])
        opsets = [helper.make_opsetid("", OPSET_VERSION), *(helper.make_opsetid(domain, 1) for domain in domains)]
        return cls(helper.make_model(graph, opset_imports=opsets, ir_version=IR_VERSION))

    @classmethod
    def from_graph(cls, source: onnx.ModelProto) -> Self:
        """Start from a copy of `source` that has no outputs."""
        model = copy.deepcopy(source)
        del model.graph.output[:]
        return cls(model)

    def add_node(self, op_type: str, *operands: Operand, **attributes: Any) -> str:
        """Return the name of the node's output."""
        inputs = [operand if isinstance(operand, str) else self._add_constant(operand) for operand in operands]
        output = f"learning/{op_type}_{len(self._graph.node)}"
        self._graph.node.append(helper.make_node(op_type, inputs, [output], output, **attributes))
        return output

    def add_outputs(self, tensors_by_name: Mapping[str, str], rank: int) -> None:
        for name, tensor in tensors_by_name.items():
            for node in self._graph.node:  # an Identity node would be left outside the quantized graph
                for names in (node.input, node.output):
                    names[:] = [name if other == tensor else other for other in names]
            self._graph.output.append(helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [None] * rank))

    def _add_constant(self, values: NDArray[Any]) -> str:
        name = f"learning/constant_{len(self._graph.initializer)}"
        typed_values = values.astype(np.float32) if values.dtype == np.float64 else values
        self._graph.initializer.append(numpy_helper.from_array(typed_values, name))
        return name
