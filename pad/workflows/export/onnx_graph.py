"""Tracing a module into an ONNX graph that onnxruntime, OpenVINO and OpenCV read alike."""

import io
import logging
import warnings
from collections.abc import Mapping, Sequence
from contextlib import redirect_stdout

import onnx
import torch
from torch import Tensor, nn

# OpenCV loads opset 18, in which reductions take their axes as an input, and then computes something else.
_OPSET = 17
FIRST_PREFIX = "first."


def trace(
    module: nn.Module, examples: Mapping[str, Tensor], outputs: Sequence[str], free: Mapping[str, Mapping[int, str]]
) -> onnx.ModelProto:
    """The module takes a list of the named `examples`. `free` names those of their axes whose length may change."""
    for name in ("torch.onnx", "onnxscript", "onnx_ir"):
        logging.getLogger(name).setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"), redirect_stdout(io.StringIO()):
        program = torch.onnx.export(
            module,
            (list(examples.values()),),
            input_names=list(examples),
            output_names=list(outputs),
            dynamic_shapes=([free[name] for name in examples],) if free else None,
            opset_version=_OPSET + 1,  # the exporter's lowest
            external_data=False,
            verbose=False,
        )
    assert program is not None
    model = program.model_proto
    graph = model.graph
    for part in (graph, *graph.node, *graph.input, *graph.output, *graph.value_info, *graph.initializer):
        del part.metadata_props[:]  # they hold this machine's source paths
    _spell_out_hard_sigmoids(graph)
    _lower_opset(model)
    return model


def joined(first: onnx.ModelProto, second: onnx.ModelProto) -> onnx.ModelProto:
    """One model, in which the outputs of `first` are the inputs of `second` named `FIRST_PREFIX` + their name.

    The nodes and initializers of `first` come first.
    """
    front = onnx.compose.add_prefix_graph(first.graph, FIRST_PREFIX, rename_inputs=False)
    connections = [(output.name, output.name) for output in front.output]
    graph = onnx.compose.merge_graphs(front, second.graph, connections, name=second.graph.name, doc_string="")
    made_by = {"producer_name": second.producer_name, "producer_version": second.producer_version}
    return onnx.helper.make_model(graph, opset_imports=second.opset_import, ir_version=second.ir_version, **made_by)


def _spell_out_hard_sigmoids(graph: onnx.GraphProto) -> None:
    """OpenCV takes any product with a HardSigmoid for a HardSwish, and so breaks MobileNetV3."""
    nodes = []
    for node in graph.node:
        if node.op_type != "HardSigmoid":
            nodes.append(node)
            continue
        values = {"alpha": 0.2, "beta": 0.5, "low": 0, "high": 1} | {own.name: own.f for own in node.attribute}
        (result,), make = node.output, onnx.helper.make_node
        alpha, beta, low, high, product, total = (f"{result}.{name}" for name in (*values, "product", "total"))
        for name, value in values.items():
            graph.initializer.append(onnx.helper.make_tensor(f"{result}.{name}", onnx.TensorProto.FLOAT, [], [value]))
        nodes.append(make("Mul", [node.input[0], alpha], [product]))
        nodes.append(make("Add", [product, beta], [total]))
        nodes.append(make("Clip", [total, low, high], [result]))
    del graph.node[:]
    graph.node.extend(nodes)


def _lower_opset(model: onnx.ModelProto) -> None:
    """ONNX's own converter has no way down for Pad and Split, which every one of our graphs holds."""
    constants = {tensor.name: tensor for tensor in model.graph.initializer}
    constants |= {node.output[0]: node.attribute[0].t for node in model.graph.node if node.op_type == "Constant"}
    for node in model.graph.node:
        if node.op_type.startswith("Reduce") and node.op_type != "ReduceSum" and len(node.input) > 1:
            axes = onnx.numpy_helper.to_array(constants[node.input.pop()])
            node.attribute.append(onnx.helper.make_attribute("axes", axes.ravel().tolist()))
        known = onnx.defs.get_schema(node.op_type, _OPSET).attributes
        for attribute in [own for own in node.attribute if own.name not in known]:
            node.attribute.remove(attribute)  # if that changes a result, the comparison with PyTorch shows it
    used = {name for node in model.graph.node for name in node.input} | {own.name for own in model.graph.output}
    for tensor in [own for own in model.graph.initializer if own.name not in used]:
        model.graph.initializer.remove(tensor)
    del model.opset_import[:]
    model.opset_import.append(onnx.helper.make_opsetid("", _OPSET))
    model.ir_version = onnx.helper.find_min_ir_version_for(list(model.opset_import))
