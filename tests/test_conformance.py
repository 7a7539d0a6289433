"""ONNX's own backend tests, and the models in `cases/`, of kinds that other runtimes have got wrong.

A case's data sets run in order on one loaded network. An input without a file keeps its default.
"""

import warnings
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnx.backend.test.loader import load_model_tests

import hybrid

# Their expected values come from one particular random generator, or they train.
LEFT_OUT = tuple(
    f"test_{name}"
    for name in ("bernoulli", "training_dropout", "gradient_", "adagrad", "adam", "momentum", "nesterov")
)

DIFFERENT = {
    "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True": (
        "it counts what ceil_mode adds beyond the declared pads, which ONNX Runtime does not"
    ),
}


def plain(value):
    if isinstance(value, onnx.TensorProto):
        return numpy_helper.to_array(value)
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return value if value is None else np.asarray(value)


def read_values(folder, prefix, declared):
    values = {}
    for index, info in enumerate(declared):
        path = folder / f"{prefix}_{index}.pb"
        if path.exists() and info.type.HasField("sequence_type"):
            values[info.name] = numpy_helper.to_list(onnx.SequenceProto.FromString(path.read_bytes()))
        elif path.exists():
            values[info.name] = plain(onnx.load_tensor(path))
    return values


def folder_cases(root):
    for path in sorted(root.glob("*/model.onnx")):
        model = onnx.load(path)
        data = [
            (
                read_values(folder, "input", model.graph.input),
                read_values(folder, "output", model.graph.output),
            )
            for folder in sorted(path.parent.glob("test_data_set_*"))
        ]
        yield pytest.param(model, data, 1e-3, 1e-6, id=path.parent.name)


def node_cases():
    with warnings.catch_warnings(action="ignore"):  # making them overflows and divides by zero on purpose
        cases = load_model_tests(kind="node")
    for case in cases:
        names = [[value.name for value in side] for side in (case.model.graph.input, case.model.graph.output)]
        data = [
            [dict(zip(side, plain(values), strict=False)) for side, values in zip(names, pair, strict=True)]
            for pair in case.data_sets
        ]
        fourier = "dft" in case.name or "stft" in case.name  # sums of hundreds that cancel to zero
        yield pytest.param(
            case.model, data, case.rtol, 1e-3 if fourier else max(case.atol, 1e-6), id=case.name
        )


def assert_same(got, want, rtol, atol):
    if want is None:
        assert got is None
    elif isinstance(want, list):
        for pair in zip(got, want, strict=True):
            assert_same(*pair, rtol, atol)
    elif want.dtype.kind in "OUS":
        assert got.tolist() == want.tolist()
    elif want.dtype.kind in "iub":
        np.testing.assert_array_equal(got, want, strict=True)
    else:
        assert got.dtype == want.dtype
        rtol = max(rtol, {"bfloat16": 2**-6, "float16": 2**-9}.get(want.dtype.name, 0))  # two ULP
        wide = np.complex128 if want.dtype.kind == "c" else np.float64
        np.testing.assert_allclose(got.astype(wide), want.astype(wide), rtol, atol, strict=True)


CASES = [
    *node_cases(),
    *folder_cases(Path(onnx.__file__).parent / "backend/test/data/simple"),
    *folder_cases(Path(__file__).parent / "cases"),
]


@pytest.mark.parametrize(
    ("model", "data", "rtol", "atol"), [c for c in CASES if not c.id.startswith(LEFT_OUT)]
)
def test_case(model, data, rtol, atol, request):
    if reason := DIFFERENT.get(request.node.callspec.id):
        request.applymarker(pytest.mark.xfail(reason=reason, raises=AssertionError, strict=True))
    check_case(model, data, rtol, atol)


def check_case(model, data, rtol, atol, **options):
    with hybrid.load(model, **options) as network:
        for feeds, expected in data:
            outputs = network.run_sync(feeds)
            for name, want in expected.items():
                assert_same(outputs[name], want, rtol, atol)
