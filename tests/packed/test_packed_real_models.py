"""Real models give the same bits after each kind of lossless packing."""

from pathlib import Path

import numpy as np
import onnx
import pytest

import hybrid
from tests import models
from tests.packed.packing import KEY, assert_identical


def shufflenet():
    """`onnx` ships it with one value for all of each weight, which would hide any mix-up."""
    model = onnx.load(Path(onnx.__file__).parent / "backend/test/data/light/light_shufflenet.onnx")
    graph, rng = model.graph, np.random.default_rng(0)
    shapes = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}
    for node in [node for node in graph.node if node.op_type == "ConstantOfShape"]:
        shape = shapes[node.input[0]]
        weight = (
            rng.uniform(0.5, 1, shape) if len(shape) == 1 else rng.normal(0, shape[1:].prod() ** -0.5, shape)
        )
        graph.initializer.append(onnx.numpy_helper.from_array(weight.astype(np.float32), node.output[0]))
        graph.node.remove(node)
    return model, {"gpu_0/data_0": rng.standard_normal((1, 3, 224, 224), np.float32)}


def minilm():
    ids = np.arange(1000, 1018).reshape(2, 9)
    return models.minilm(), {"input_ids": ids, "attention_mask": ids > 0, "token_type_ids": 0 * ids}


@pytest.mark.parametrize("sample", [shufflenet, minilm])
def test_results_are_equal_before_and_after_packing(sample, path):
    source, feeds = sample()
    network = hybrid.load(source)
    expected = network.run_sync(feeds)
    assert all(np.isfinite(value).all() and value.std() > 0 for value in expected.values())
    plain = network.save(path)
    assert_identical(hybrid.load(path).run_sync(feeds), expected)
    small = network.save(path, key=KEY, enable_compress_weight=True, fusion_size=48 << 20)
    assert_identical(hybrid.load(path, key=KEY).run_sync(feeds), expected)
    assert small.file_bytes < 0.9 * plain.file_bytes
