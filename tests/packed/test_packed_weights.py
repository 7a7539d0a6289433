"""Chunks, views and codings."""

import ml_dtypes
import numpy as np
import pytest

import hybrid
from hybrid import OptionError, PackedFile
from hybrid.packed import codings
from tests.packed.packing import KEY, assert_identical, holding, scaled
from tests.runtime.support import floats, parse

TENTHS = {"a": np.float32([0.1]), "b": np.float32([0.2]), "c": np.float32([0.3])}
RNG = np.random.default_rng


def stored(path, key=None):
    with PackedFile(path, key=key) as file:
        weights = file.weights()
        return weights, {name: file.tensor(weight) for name, weight in weights.items()}


@pytest.mark.parametrize("key", [None, KEY], ids=["plain", "encrypted"])
def test_tensors_are_views_of_one_flat_unpadded_chunk_for_each_dtype(path, key):
    hybrid.save(holding(**TENTHS, d=np.int8([[1, 2]]), e=np.int8([3])), path, key=key)
    with PackedFile(path, key=key) as file:
        weights = file.weights()
        chunks = {name: file.chunk(weight) for name, weight in weights.items()}
        assert chunks["a"] is chunks["b"] is chunks["c"] and chunks["d"] is chunks["e"]
        assert_identical(
            chunks,
            dict.fromkeys("abc", np.float32([0.1, 0.2, 0.3])) | dict.fromkeys("de", np.int8([1, 2, 3])),
        )
        for value in file.graph().outputs:
            assert np.shares_memory(value.data, chunks[value.name]) and not value.data.flags.writeable
        assert chunks["a"].ctypes.data % 64 == 0


def test_fusion_size_caps_a_chunk_and_refuses_a_larger_tensor(path):
    hybrid.save(holding(**TENTHS), path, fusion_size=8)
    weights, values = stored(path)
    assert [(weight.chunk, weight.offset) for weight in weights.values()] == [(0, 0), (0, 4), (1, 0)]
    assert_identical(values, TENTHS)
    with pytest.raises(OptionError, match="fusion_size is 8, but tensor 'w' alone has 64 bytes"):
        hybrid.save(scaled(), path, fusion_size=8)


def test_the_finder_gives_the_chunk_and_byte_offset_of_each_parameter_that_has_a_value(path):
    hybrid.save(parse("g (float[1] x) => (float[1] y) { y = Sum(x, a, b, c) }", **TENTHS), path)
    places = {name: (weight.chunk, weight.offset) for name, weight in stored(path)[0].items()}
    assert places == {"a": (0, 0), "b": (0, 4), "c": (0, 8)}


def test_graphs_of_one_file_store_equal_weights_once(path):
    one = hybrid.save(scaled(size=64), path).weight_bytes
    assert (
        hybrid.save({"a": scaled(size=64), "b": scaled(size=64), "c": scaled(3, 64)}, path).weight_bytes
        == 2 * one
    )
    with PackedFile(path) as file:
        assert file.weights("a") == file.weights("b") and file.weights("c")["w"].chunk == 1


def test_a_compressed_tensor_keeps_its_type_and_reports_its_stored_size_and_coding(path):
    shape = 1, 224, 224, 3
    given = {"blank": np.zeros(shape, np.int8), "noise": RNG(0).integers(-4, 4, shape, np.int16)}
    saved = hybrid.save(holding(**given), path, enable_compress_weight=True)
    weights, values = stored(path)
    blank, noise = weights.values()
    assert (blank.dtype, blank.shape, blank.coding, blank.nbytes) == (np.int8, shape, "zstd", 150528)
    assert (noise.dtype, noise.shape, noise.coding, noise.stored_bytes) == (np.int16, shape, "bits", 56448)
    assert blank.stored_bytes <= 50 and saved.stored_weight_bytes == blank.stored_bytes + noise.stored_bytes
    assert_identical(values, given)


def test_bit_packing_offsets_signed_values_and_puts_the_lowest_bit_first():
    assert codings.pack_bits(np.int8([-8, 7]), 4) == b"\xf0"
    assert codings.pack_bits(np.int16([-4, 3, 1]), 3) == bytes([0b01_111_000, 0b1])
    assert codings.pack_bits(np.uint8([1, 2, 3]), 2) == bytes([0b11_10_01])


@pytest.mark.parametrize(
    ("dtype", "low", "high", "bits"),
    [
        (np.bool_, 0, 1, 1),
        (np.int8, -1, 0, 1),
        (np.int8, -8, 8, 5),
        (np.uint8, 0, 8, 4),
        (ml_dtypes.int4, -8, 7, 4),
        (ml_dtypes.uint2, 0, 3, 2),
        (np.int16, -1025, 3, 12),
        (np.int64, -(2**31), 2**31 - 1, 32),
        (np.uint64, 0, 2**32 - 1, 32),
    ],
)
def test_bit_packing_is_exact_in_the_fewest_bits(dtype, low, high, bits):
    values = np.concatenate([[low, high], RNG(0).integers(low, high + 1, codings.STEP + 3)]).astype(dtype)
    assert codings.bits_needed(values) == bits
    data = memoryview(codings.pack_bits(values, bits))
    np.testing.assert_array_equal(
        codings.unpack_bits(data, values.dtype, values.size, bits), values, strict=True
    )


def test_entropy_coding_is_exact_and_brings_skewed_symbols_near_their_entropy(path):
    given = {
        "skewed": RNG(0).laplace(0, 5, 100_000).round().astype(np.int8),
        "even": RNG(0).integers(0, 256, 9000, np.uint8),
    }
    hybrid.save(holding(**given), path, enable_compress_weight=True)
    weights, values = stored(path)
    shares = np.unique(given["skewed"], return_counts=True)[1] / 100_000
    assert weights["skewed"].stored_bytes < 1.03 * -(shares @ np.log2(shares)) * 100_000 / 8
    assert [weight.coding for weight in weights.values()] == ["zstd", "raw"]
    assert_identical(values, given)


def test_a_list_of_nodes_chooses_the_weights_to_compress(path, tmp_path):
    text = """g (float[n, 64] x) => (float[n, 64] y) {
        [first] h = MatMul(x, a)
        w = DequantizeLinear(q, scale)
        [second] y = MatMul(h, w)
    }"""
    model = parse(text, a=floats(64, 64), q=RNG(0).integers(-8, 8, (64, 64), np.int8), scale=np.float32(0.1))
    (tmp_path / "nodes").write_text("second;frist")
    network = hybrid.load(model, compress_weight_conf=tmp_path / "nodes")
    with pytest.warns(UserWarning, match="no node 'frist' .did you mean 'first'"):
        network.save(path)
    assert {name: weight.coding for name, weight in stored(path)[0].items()} == {
        "a": "raw",
        "q": "bits",
        "scale": "raw",
    }
    assert_identical(hybrid.load(path).run_sync({"x": floats(2, 64)}), network.run_sync({"x": floats(2, 64)}))
    network.save(path, enable_compress_weight=True)
    assert stored(path)[0]["a"].coding == "zstd"


def test_weights_that_shrink_beyond_what_a_reader_trusts_still_load(path):
    b = hybrid.GraphBuilder()
    hybrid.save(b.build(y=b.constant(np.zeros(80 << 20, np.uint8))), path, enable_compress_weight=True)
    data = hybrid.read_graph(path).outputs[0].data
    assert path.stat().st_size < 1 << 17 and data.size == 80 << 20 and not data.any()
