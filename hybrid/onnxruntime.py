"""A stand-in for the `onnxruntime` module: `import hybrid.onnxruntime as ort`, or call `install()`.

Settings that only tune ONNX Runtime are accepted and have no effect. What would change a result or a
side effect, and has no counterpart here, is left out, so that using it raises.
"""

from __future__ import annotations

import sys
import warnings
from collections.abc import Mapping, Sequence
from enum import IntEnum
from functools import partial
from itertools import chain, repeat
from types import ModuleType
from typing import Any

from attrs import Factory, define, frozen

from graph.dims import Dim, Symbol
from graph.errors import HybridError, InputError, ModelError, NodeError
from graph.types import OptionalType, SequenceType, TensorType, Type, UnknownType
from hybrid.network import ModelSource, load
from hybrid.options import limits_among, suggestion
from hybrid.packed.sources import read_model

# Libraries compare it, so it is that of the ONNX Runtime whose interface this follows.
__version__ = "1.32.0"

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
Providers = Sequence[str | tuple[str, Mapping[str, Any]]]
_ERRORS = {
    "Fail": HybridError,
    "InvalidArgument": InputError,
    "RuntimeException": NodeError,
    **dict.fromkeys(("InvalidGraph", "InvalidProtobuf", "NoSuchFile", "NotImplemented"), ModelError),
}
_ELEMENT_NAMES = {"float32": "float", "float64": "double", "object": "string"}


class GraphOptimizationLevel(IntEnum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(IntEnum):
    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


@define
class RunOptions:
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    only_execute_path_to_fetches: bool = False


@define
class SessionOptions:
    """Only `intra_op_num_threads`, `graph_optimization_level` and overridden dimensions have an effect."""

    intra_op_num_threads: int = 0
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    inter_op_num_threads: int = 0
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    execution_order: ExecutionOrder = ExecutionOrder.DEFAULT
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    enable_profiling: bool = False
    use_deterministic_compute: bool = False
    use_per_session_threads: bool = True
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    _entries: dict[str, str] = Factory(dict)
    _sizes: dict[str, int] = Factory(dict)

    def add_session_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_session_config_entry(self, key: str) -> str:
        if key not in self._entries:
            raise RuntimeError(f"the options have no entry {key!r}")
        return self._entries[key]

    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        self._sizes[name] = size

    def _for_load(self, source: ModelSource, limits: Mapping[str, Any]) -> dict[str, Any]:
        # One set of options may serve several models, and `load` refuses a name that the model lacks.
        parameters = read_model(source, **limits)[0].parameters if self._sizes else ()
        axes = {str(size) for p in parameters for size in getattr(p.type, "shape", ())}
        return {
            **limits,
            "threads": self.intra_op_num_threads if self.intra_op_num_threads > 0 else None,
            "opt_level": int(self.graph_optimization_level != GraphOptimizationLevel.ORT_DISABLE_ALL),
            "input_shape_range": {name: size for name, size in self._sizes.items() if name in axes},
        }


@frozen
class NodeArg:
    """An input or an output. Each axis is a size, a name or None."""

    name: str
    type: str
    shape: list[int | str | None]


@frozen
class ModelMetadata:
    producer_name: str
    graph_name: str
    domain: str
    description: str
    graph_description: str
    version: int
    custom_metadata_map: dict[str, str]


def _type_name(type_: Type) -> str:
    if isinstance(type_, OptionalType):
        return f"optional({_type_name(type_.content)})"
    element = "undefined" if type_.dtype is None else type_.dtype.name.replace("_", "")
    tensor = f"tensor({_ELEMENT_NAMES.get(element, element)})"
    return f"seq({tensor})" if isinstance(type_, SequenceType) else tensor


def _axis(size: Dim) -> int | str | None:
    if isinstance(size, Symbol):
        # These mark the names that the reader and the tracer make up.
        return None if size.name.endswith("]") or size.name.startswith("?") else size.name
    return size if isinstance(size, int) else None


def _describe(name: str, type_: Type) -> NodeArg:
    content = type_.content if isinstance(type_, OptionalType) else type_
    return NodeArg(name, _type_name(type_), [_axis(size) for size in getattr(content, "shape", ())])


def _output_type(inferred: Type, declared: Type) -> Type:
    """What inference proved, with the file's own names for the axes that stay open."""
    if isinstance(inferred, UnknownType):
        return declared
    stated = getattr(declared, "shape", ())
    if not isinstance(inferred, TensorType) or len(inferred.shape) != len(stated):
        return inferred
    pairs = zip(inferred.shape, stated, strict=True)
    shape = [
        its if isinstance(_axis(its), str) and not isinstance(ours, int) else ours for ours, its in pairs
    ]
    return TensorType(inferred.dtype, shape)


class InferenceSession:
    """`network` is the `hybrid.Network` behind it, for `await session.network.run(...)`."""

    def __init__(
        self,
        path_or_bytes: ModelSource,
        sess_options: SessionOptions | None = None,
        providers: Providers | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
        **tuning: Any,
    ) -> None:
        self._options = sess_options or SessionOptions()
        settings = self._options._for_load(path_or_bytes, limits_among(tuning))
        self._load = partial(load, path_or_bytes, **settings)
        self.network = self._load(device=_device(providers, provider_options))

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: RunOptions | None = None,
    ) -> list[Any]:
        """The named outputs in the order asked, or all of them."""
        outputs = self.network.run_sync(input_feed)
        if not output_names:
            return list(outputs.values())
        try:
            return [outputs[name] for name in output_names]
        except KeyError as error:
            hint = suggestion(error.args[0], outputs)
            raise InputError(f"unknown output {error}{hint}; the model gives {list(outputs)}") from None

    def get_inputs(self) -> list[NodeArg]:
        return self._inputs(has_default=False)

    def get_overridable_initializers(self) -> list[NodeArg]:
        return self._inputs(has_default=True)

    def _inputs(self, *, has_default: bool) -> list[NodeArg]:
        inputs = self.network.model.inputs.values()
        return [_describe(spec.name, spec.type) for spec in inputs if spec.has_default == has_default]

    def get_outputs(self) -> list[NodeArg]:
        model = self.network.model
        declared = model.metadata.get("output_types") or model.outputs.values()
        return [
            _describe(name, _output_type(inferred, stated))
            for (name, inferred), stated in zip(model.outputs.items(), declared, strict=False)
        ]

    def get_modelmeta(self) -> ModelMetadata:
        metadata = self.network.model.metadata
        return ModelMetadata(
            producer_name=metadata.get("producer_name", ""),
            graph_name=self.network.model.name,
            domain=metadata.get("domain", ""),
            description=metadata.get("doc_string", ""),
            graph_description=metadata.get("graph_doc_string", ""),
            version=metadata.get("model_version", 0),
            custom_metadata_map=dict(metadata.get("properties", {})),
        )

    def get_session_options(self) -> SessionOptions:
        return self._options

    def get_providers(self) -> list[str]:
        return list(self.get_provider_options())

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        device = self.network.device
        return {CPU: {}} if device.type == "cpu" else {CUDA: {"device_id": str(device.id)}, CPU: {}}

    def set_providers(
        self, providers: Providers | None = None, provider_options: Sequence[Mapping[str, Any]] | None = None
    ) -> None:
        """Loads the model again if that changes its device."""
        if (device := _device(providers, provider_options)) != self.network.model.options.device:
            self.network = self._load(device=device)


def _device(providers: Providers | None, options: Sequence[Mapping[str, Any]] | None) -> str:
    """That of the first provider that is available. Like ONNX Runtime, it warns of those that are not."""
    devices = []
    for provider, settings in zip(providers or (), chain(options or (), repeat({})), strict=False):
        name, settings = (provider, settings) if isinstance(provider, str) else provider
        if name == CPU:
            devices.append("cpu")
        elif name == CUDA and CUDA in get_available_providers():
            devices.append(f"cuda:{settings.get('device_id', 0)}")
        else:
            warnings.warn(f"provider {name!r} is not available, so another runs the model", stacklevel=3)
    return next(iter(devices), "cpu")


def get_available_providers() -> list[str]:
    from executors.cuda.device import is_present

    return [CUDA, CPU] if is_present() else [CPU]


def get_all_providers() -> list[str]:
    return [CUDA, CPU]


def get_device() -> str:
    return "GPU" if CUDA in get_available_providers() else "CPU"


def _ignore(*arguments: Any, **keywords: Any) -> None:
    """Hybrid has no log, no telemetry and no libraries to preload."""


set_default_logger_severity = set_default_logger_verbosity = _ignore
disable_telemetry_events = enable_telemetry_events = preload_dlls = _ignore


def install() -> None:
    """Makes `import onnxruntime` give this module, in this process. Call it before importing what uses it."""
    this = sys.modules[__name__]
    if sys.modules.get("onnxruntime") is this:
        return
    if sys.modules.get("onnxruntime") is not None:
        warnings.warn(
            "onnxruntime was imported before install(), and what imported it keeps it", stacklevel=2
        )
    # Libraries reach into these for the classes of errors.
    capi, state = ModuleType("onnxruntime.capi"), ModuleType("onnxruntime.capi.onnxruntime_pybind11_state")
    vars(state).update(_ERRORS, get_available_providers=get_available_providers, get_device=get_device)
    vars(capi).update(onnxruntime_pybind11_state=state, _pybind_state=state)
    vars(this).update(capi=capi)
    sys.modules.update(
        {
            "onnxruntime": this,
            capi.__name__: capi,
            state.__name__: state,
            "onnxruntime.capi._pybind_state": state,
        }
    )
