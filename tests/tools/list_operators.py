"""Write docs/operators.md, by lowering samples of each registered operator.

python -m tests.tools.list_operators
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
from onnx import numpy_helper

from executors import native
from graph.ir import Node
from graph.lower import lower
from graph.onnx.reader import read_onnx
from graph.registry import Composite, operators
from graph.types import TensorType
from tests.tools.operator_samples import Sample, samples

PAGE = Path(__file__).parents[2] / "docs" / "operators.md"
# `GraphBuilder` and the build options add these, and no ONNX file holds them.
NOT_ONNX = ("Case", "While", "Gears", "Preprocess", "InFloat16", "InFloat32")
# Native code holds these on every CPU, so the page does not depend on where it is written.
ORDINARY = frozenset(map(np.dtype, "?bBhHiIqQfd"))

INTRODUCTION = """\
# Operators

<!-- Written by `python -m tests.tools.list_operators`. -->

Hybrid has {count} operators, up to opset {opset}. A *native* one compiles into the machine code of its
region. Any other runs on the *host*, in NumPy, between two regions. `print(network.model)` shows where
each node of your model runs, and why.

The tables come from lowering samples of each operator, which are ONNX's own node tests where it has any,
and asking the native executor whether it takes the result.

- They hold for booleans, integers of 8 to 64 bits, float32 and float64. float16 is native too, on x86
  with F16C and on AArch64. A node runs on the host if it reads or writes strings, sequences, optionals or
  another dtype at run time.
- An operand that decides a rank or a form must be a constant for the node to be native, as the notes say.
  Exporters nearly always make it one. Otherwise the node runs on the host.
- If, Loop and Scan are native when all of their bodies are.
- A node whose inputs are all constants is normally computed while the model is built.
- Scatter and Upsample, of old opsets, are read as ScatterElements and Resize.
"""


class Verdict(NamedTuple):
    refused: list[Node]
    constants: list[str]


def listed() -> list[str]:
    return sorted(k for k, op in operators().items() if isinstance(op, Composite) and k not in NOT_ONNX)


def _refused(sample: Sample, constants: Collection[str]) -> list[Node]:
    """The lowered nodes that native code does not take, when the named inputs are constants."""
    model = onnx.ModelProto.FromString(sample.model.SerializeToString())
    variable = [value for value in model.graph.input if value.name not in constants]
    del model.graph.input[:]
    model.graph.input.extend(variable)
    model.graph.initializer.extend(
        numpy_helper.from_array(np.asarray(sample.values[k]), k) for k in constants
    )
    graph = lower(read_onnx(model))
    refused = [node for node in graph.nodes if not native.accepts(node)]
    # A node that dissolves may still hand on what no region can hold.
    foreign = [v for v in (*graph.parameters, *graph.outputs) if not isinstance(v.type, TensorType)]
    return refused or [Node(inputs=(value,)) for value in foreign]


def _label(sample: Sample, name: str) -> str:
    (node,) = sample.model.graph.node
    position = list(node.input).index(name)
    if not onnx.defs.has(node.op_type, node.domain):
        return f"input {position}"
    formal = onnx.defs.get_schema(node.op_type, node.domain).inputs
    return f"`{formal[min(position, len(formal) - 1)].name}`"


def _judge(sample: Sample) -> Verdict:
    """Finds the fewest operands, the first aside, that must be constants for the node to be native."""
    if not (refused := _refused(sample, ())):
        return Verdict([], [])
    constants = [k for k, v in list(sample.values.items())[1:] if isinstance(v, np.ndarray | np.generic)]
    if not constants or (refused := _refused(sample, constants)):
        return Verdict(refused, [])
    for name in list(constants):
        if not _refused(sample, fewer := [other for other in constants if other != name]):
            constants = fewer
    return Verdict([], [_label(sample, name) for name in constants])


def _is_ordinary(sample: Sample) -> bool:
    graph = lower(read_onnx(sample.model))
    declared = graph.metadata["output_types"]
    types = [*(value.type for value in (*graph.parameters, *graph.outputs)), *declared]
    known = [type_ for type_ in types if getattr(type_, "dtype", True) is not None]
    return all(getattr(type_, "dtype", None) in ORDINARY and not hasattr(type_, "ranks") for type_ in known)


def _row(name: str, found: Sequence[Sample]) -> str:
    verdicts = list(map(_judge, list(filter(_is_ordinary, found)) or found))
    natives = sum(not verdict.refused for verdict in verdicts)
    place = "host" if not natives else "native" if natives == len(verdicts) else "native in part"
    notes = [f"{natives} of {len(verdicts)} samples"] * (0 < natives < len(verdicts))
    if constants := list(dict.fromkeys(label for verdict in verdicts for label in verdict.constants)):
        notes.append(f"with constant {', '.join(constants)}")
    return f"| {name.rpartition('::')[2]} | {place} | {', '.join(notes)} |"


def _lines() -> Iterator[str]:
    by_operator, by_domain = defaultdict(list), defaultdict(list)
    for sample in samples():
        by_operator[sample.operator].append(sample)
    if missing := [name for name in listed() if name not in by_operator]:
        raise LookupError(f"operator_samples.py needs a sample of {', '.join(missing)}")
    for name in listed():
        by_domain[name.rpartition("::")[0] or "ai.onnx"].append(_row(name, by_operator[name]))
    yield INTRODUCTION.format(count=len(listed()), opset=onnx.defs.onnx_opset_version())
    for domain, rows in sorted(by_domain.items()):
        yield from (f"## {domain}", "", "| Operator | Runs | Notes |", "|---|---|---|", *rows, "")


def page() -> str:
    return "\n".join(_lines())


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
