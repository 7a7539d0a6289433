"""ONNX's standard backend interface. The module itself serves as a backend, as does its class.

Keyword arguments are the options of `hybrid.load`.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnx.backend.base import Backend, BackendRep, namedtupledict

from graph.errors import InputError, ModelError, OptionError
from hybrid.builder import HybridModelBuilder
from hybrid.network import ModelSource, Network, load, read_graph
from hybrid.options import Options

# ONNX's test runner hands its tolerances to `prepare` too.
_NOT_OPTIONS = frozenset(("rtol", "atol"))


def _plain(value: Any) -> Any:
    if isinstance(value, onnx.TensorProto):
        return numpy_helper.to_array(value)
    return [_plain(item) for item in value] if isinstance(value, list) else value


def _by_name(inputs: Any, names: Sequence[str]) -> dict[str, Any]:
    if isinstance(inputs, Mapping):
        return {name: _plain(value) for name, value in inputs.items()}
    values = inputs if isinstance(inputs, list | tuple) else [inputs]
    if len(values) > len(names):
        raise InputError(f"{len(values)} inputs were given, but the model takes {list(names)}")
    return dict(zip(names, map(_plain, values), strict=False))


def _declare(name: str, value: Any) -> onnx.ValueInfoProto:
    if isinstance(value, list):
        code = (
            helper.np_dtype_to_tensor_dtype(np.asarray(value[0]).dtype) if value else onnx.TensorProto.FLOAT
        )
        return helper.make_tensor_sequence_value_info(name, code, None)
    array = np.asarray(value)
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)


class HybridRep(BackendRep):
    """A prepared model."""

    def __init__(self, network: Network) -> None:
        self.network = network
        inputs = network.model.inputs
        self._all = list(inputs)
        self._required_first = sorted(inputs, key=lambda name: inputs[name].has_default)
        self._outputs = namedtupledict("Outputs", list(network.model.outputs))

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Takes a dict, a list or one array. The result can be indexed by position and by name.

        A list holds all the inputs in the graph's order, or only those that have no initializer.
        """
        is_full = isinstance(inputs, list | tuple) and len(inputs) == len(self._all)
        feeds = _by_name(inputs, self._all if is_full else self._required_first)
        return self._outputs(*self.network.run_sync(feeds).values())


class HybridBackend(Backend):
    @classmethod
    def supports_device(cls, device: str) -> bool:
        """The CPU, or CUDA where there is such a GPU. Either may have an id, as in `CUDA:1`."""
        try:
            place = Options.parse({"device": device.lower()}).place
        except OptionError:
            return False
        if place.type == "cpu":
            return True
        from executors.cuda.device import is_present

        return is_present(place.id)

    @classmethod
    def is_compatible(cls, model: ModelSource, device: str = "CPU", **kwargs: Any) -> bool:
        """Whether the model can be lowered for the device. It compiles nothing."""
        try:
            HybridModelBuilder(read_graph(model), **cls._options(kwargs)).lower()
        except ModelError:
            return False
        return cls.supports_device(device)

    @classmethod
    def prepare(cls, model: ModelSource, device: str = "CPU", **kwargs: Any) -> HybridRep:
        return HybridRep(load(model, device=device.lower(), **cls._options(kwargs)))

    @classmethod
    def run_model(
        cls, model: ModelSource, inputs: Any, device: str = "CPU", **kwargs: Any
    ) -> tuple[Any, ...]:
        prepared = cls.prepare(model, device, **kwargs)
        with prepared.network:
            return prepared.run(inputs)

    @classmethod
    def run_node(
        cls, node: onnx.NodeProto, inputs: Any, device: str = "CPU", outputs_info: Any = None, **kwargs: Any
    ) -> tuple[Any, ...]:
        """Runs one node, in the newest opset of its domain or in `opset_version`."""
        feeds = _by_name(inputs, [name for name in node.input if name])
        graph = helper.make_graph(
            [node],
            node.op_type,
            [_declare(*item) for item in feeds.items()],
            [helper.make_empty_tensor_value_info(name) for name in node.output if name],
        )
        newest = {"": onnx.defs.onnx_opset_version(), "ai.onnx.ml": onnx.defs.onnx_ml_opset_version()}
        opset = helper.make_opsetid(node.domain, kwargs.pop("opset_version", newest.get(node.domain, 1)))
        return cls.run_model(helper.make_model(graph, opset_imports=[opset]), feeds, device, **kwargs)

    @staticmethod
    def _options(given: Mapping[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in given.items() if name not in _NOT_OPTIONS}


is_compatible = HybridBackend.is_compatible
prepare = HybridBackend.prepare
run = run_model = HybridBackend.run_model
run_node = HybridBackend.run_node
supports_device = HybridBackend.supports_device
