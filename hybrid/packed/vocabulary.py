"""The names that a file uses. They never change: when one changes inside Hybrid, translate it here."""

from __future__ import annotations

from graph.tracer import FORCE_INFERENCE

# Operators mean what they do in this opset of ONNX. A release that follows a later one must upgrade
# the nodes of older files, with the steps in `graph.onnx.opsets`.
OPSET = 29

# From the file's name to Hybrid's. Every other operator and attribute has one name in both.
OPERATORS = {
    "hybrid::After": "after",
    "hybrid::Case": "Case",
    "hybrid::Python": "python",
    "hybrid::While": "While",
    # What Python's operators record in a `GraphBuilder`.
    "hybrid::Add": "add",
    "hybrid::Sub": "sub",
    "hybrid::Mul": "mul",
    "hybrid::Div": "div",
    "hybrid::Mod": "mod",
    "hybrid::Pow": "pow",
    "hybrid::Neg": "neg",
    "hybrid::Abs": "abs",
    "hybrid::And": "and",
    "hybrid::Or": "or",
    "hybrid::Xor": "xor",
    "hybrid::Not": "not",
    "hybrid::ShiftLeft": "shift_left",
    "hybrid::ShiftRight": "shift_right",
    "hybrid::Equal": "equal",
    "hybrid::Less": "less",
    "hybrid::LessEqual": "less_equal",
}
ATTRIBUTES = {"hybrid::captures": "captures", "hybrid::force_inference": FORCE_INFERENCE}
# Besides the primitives, which are in lower case.
_INTERNAL = frozenset(("Gears", "InFloat16", "InFloat32", "Preprocess", *OPERATORS.values()))

# What a graph's `metadata` holds of the ONNX model that it came from.
PROVENANCE: dict[str, type] = {
    "producer_name": str,
    "producer_version": str,
    "domain": str,
    "doc_string": str,
    "graph_doc_string": str,
    "model_version": int,
    "ir_version": int,
}

# In any domain, an operator of one of these names that Hybrid does not define passes its operand through.
GRADIENT_MARKERS = frozenset(("PreventGradient", "SetGrad", "StopGradient"))


def is_internal(op: str) -> bool:
    """Whether the name may change in any release, which keeps it out of files."""
    return op in _INTERNAL or ("::" not in op and not op[:1].isupper())
