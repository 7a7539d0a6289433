"""`hybrid.onnxruntime` answers as the real module does."""

import numpy as np
import onnx
import onnxruntime as real
import pytest

import hybrid
import hybrid.onnxruntime as ours
from tests.children import python
from tests.runtime.support import floats, parse

FEEDS = {"x": floats(2, 5, 3), "words": np.array(["a", "b"], object), "rows": [np.arange(3)]}


@pytest.fixture(scope="module")
def model():
    model = parse(
        """sample (float[batch, ?, 3] x, string[2] words, seq(int64) rows, optional(double[n]) extra,
                   float[3] bias)
        => (float[batch, ?, 3] y, float16[rows, ?, ?] sums, string[2] same, int64 count, bool given) {
            y = Add(x, bias)
            wide = ReduceMax<keepdims = 1>(y, axes)
            sums = Cast<to = 10>(wide)
            same = Identity(words)
            count = SequenceLength(rows)
            given = OptionalHasElement(extra)
        }""",
        bias=np.float32([1, 2, 3]),
        axes=np.int64([1]),
    )
    model.producer_name, model.domain, model.model_version = "tests", "org.example", 7
    model.doc_string, model.graph.doc_string = "of the model", "of the graph"
    onnx.helper.set_model_props(model, {"character": "a\nb"})
    return model.SerializeToString()


@pytest.fixture(scope="module")
def sessions(model):
    return ours.InferenceSession(model), real.InferenceSession(model)


def in_new_process(code):
    return python("-W", "error", "-c", code).stdout.split()


@pytest.mark.parametrize("method", ["get_inputs", "get_outputs", "get_overridable_initializers"])
def test_inputs_and_outputs_are_described_alike(sessions, method):
    got, want = ([(arg.name, arg.type, arg.shape) for arg in getattr(s, method)()] for s in sessions)
    assert got == want != []


def test_metadata_and_providers(sessions):
    names = [name for name in dir(real.ModelMetadata) if not name.startswith("_")]
    got, want = ({name: getattr(s.get_modelmeta(), name) for name in names} for s in sessions)
    assert got == want
    assert sessions[0].get_providers() == ours.get_available_providers() == ["CPUExecutionProvider"]
    assert sessions[0].get_provider_options() == sessions[1].get_provider_options()


@pytest.mark.parametrize("names", [None, [], ["count", "y"], ("sums",)])
@pytest.mark.parametrize("more", [{}, {"bias": np.zeros(3, np.float32), "extra": np.ones(2)}])
def test_outputs_come_in_the_order_asked(sessions, names, more):
    got, want = (session.run(output_names=names, input_feed=FEEDS | more) for session in sessions)
    assert isinstance(got, list)
    for pair in zip(got, want, strict=True):
        np.testing.assert_array_equal(*pair, strict=True)


def test_mistakes_are_named(sessions):
    with pytest.raises(hybrid.InputError, match=r"unknown output 'sum' \(did you mean 'sums'"):
        sessions[0].run(["sum"], FEEDS)
    with pytest.raises(ValueError, match="missing input 'x'"):
        sessions[0].run(None, {})


def test_options_that_have_an_effect(model):
    options = ours.SessionOptions()
    options.intra_op_num_threads = 1
    options.graph_optimization_level = ours.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.add_free_dimension_override_by_name("batch", 4)
    session = ours.InferenceSession(model, options)
    assert (session.network.model.options.threads, session.network.model.options.opt_level) == (1, 0)
    assert session.get_inputs()[0].shape == [4, None, 3]
    with pytest.raises(hybrid.ShapeRangeError):
        session.run(None, FEEDS)


def test_an_override_of_a_dimension_that_the_model_lacks_is_ignored(model):
    options = ours.SessionOptions()
    options.add_free_dimension_override_by_name("batch", 2)
    options.add_free_dimension_override_by_name("absent", 4)
    assert ours.InferenceSession(model, options).get_inputs()[0].shape == [2, None, 3]


def test_a_setting_that_cannot_be_honoured_raises():
    with pytest.raises(AttributeError):
        ours.SessionOptions().optimized_model_filepath = "optimized.onnx"
    with pytest.raises(AttributeError):
        ours.RunOptions().terminate = True


def test_other_providers_warn(model):
    with pytest.warns(UserWarning, match="'CoreMLExecutionProvider' is not available"):
        session = ours.InferenceSession(model, providers=[("CoreMLExecutionProvider", {}), ours.CPU])
    assert session.run(["count"], FEEDS) == [1]


def test_nothing_is_imported_or_replaced_until_it_is_asked_for():
    assert in_new_process(
        """
import sys, hybrid
def show(): print(*(name in sys.modules for name in ("hybrid.onnxruntime", "onnxruntime", "onnx")), sep=",")
show()
hybrid.onnxruntime.InferenceSession
show()
hybrid.backend.prepare
show()
print(hasattr(hybrid, "absent"))
"""
    ) == ["False,False,False", "True,False,False", "True,False,True", "False"]


def test_install():
    assert in_new_process(
        """
import importlib.util, hybrid
hybrid.onnxruntime.install()
hybrid.onnxruntime.install()
import onnxruntime.capi._pybind_state
from onnxruntime import InferenceSession
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidProtobuf
print(InferenceSession.__module__, importlib.util.find_spec("onnxruntime") is not None)
try:
    InferenceSession(b"no model")
except InvalidProtobuf:
    print("caught")
"""
    ) == ["hybrid.onnxruntime", "True", "caught"]


def test_a_late_install_warns():
    code = """
import warnings, onnxruntime, hybrid
with warnings.catch_warnings(record=True, action="always") as caught:
    hybrid.onnxruntime.install()
import onnxruntime
print(len(caught), onnxruntime.__name__)
"""
    assert in_new_process(code) == ["1", "hybrid.onnxruntime"]
