"""What a request may hold, what it is told when it is wrong, and who owns the outputs."""

import itertools

import numpy as np
import pytest

import hybrid
from tests.runtime.support import assert_close, floats, parse

ADD = "g (float[n, 3] x, float[n, 3] bias) => (float[n, 3] y) { y = Add(x, bias) }"


@pytest.fixture
def network(load):
    return load(parse(ADD))


def echo(load, dtype, shape):
    b = hybrid.GraphBuilder()
    network = load(b.build(y=b.input("x", dtype, shape)))
    return lambda value: network.run_sync({"x": value})["y"]


@pytest.mark.parametrize(
    ("feeds", "error", "message"),
    [
        ({"x": floats(2, 3)}, hybrid.InputError, r"missing input 'bias'.*bias: float32\[n, 3\]"),
        ({"x": floats(2, 3), "bias": floats(2, 3), "z": 1}, hybrid.InputError, "unknown input 'z'"),
        ({"x": floats(2, 3), "bais": floats(2, 3)}, hybrid.InputError, "did you mean 'bias'"),
        ({"x": floats(3), "bias": floats(2, 3)}, hybrid.InputError, r"'x' has shape \[3\], of rank 1"),
        ({"x": floats(2, 4), "bias": floats(2, 3)}, hybrid.ShapeRangeError, "'x' has size 4 on axis 1.*be 3"),
        ({"x": floats(2, 3) * 1j, "bias": floats(2, 3)}, hybrid.InputError, "'x' has dtype complex64"),
        ({"x": [["a"] * 3], "bias": floats(1, 3)}, hybrid.InputError, "'x' has dtype str"),
        ({"x": [[1, 2, 3], [4]], "bias": floats(2, 3)}, hybrid.InputError, "'x' cannot be read as an array"),
        ({"x": None, "bias": floats(2, 3)}, hybrid.InputError, "'x' is None"),
        ([floats(2, 3), floats(2, 3)], hybrid.InputError, "a request is a dict"),
        (floats(2, 3), hybrid.InputError, "a request is a dict"),
        (
            {"x": floats(2, 3), "bias": floats(4, 3)},
            hybrid.SizeMismatchError,
            r"Add.*'bias' is float32\[4, 3\]",
        ),
    ],
)
async def test_a_bad_request_is_explained_and_the_network_stays_usable(network, feeds, error, message):
    with pytest.raises(error, match=message):
        network.run_sync(feeds)
    with pytest.raises(error, match=message):
        await network.run(feeds)
    assert_close(network.run_sync({"x": floats(2, 3), "bias": floats(2, 3)})["y"], 2 * floats(2, 3))


def test_lists_views_and_read_only_arrays_just_work(network):
    x = floats(4, 3)
    read_only = x.copy()
    read_only.flags.writeable = False
    unaligned = np.frombuffer(b"\0" + x.tobytes(), np.float32, offset=1).reshape(4, 3)
    strided = np.repeat(x, 2, axis=0)[::2]
    forms = x.tolist(), np.asfortranarray(x), strided, read_only, unaligned, x.astype(">f4"), x.astype(float)
    for form in forms:
        y = network.run_sync({"x": form, "bias": x})["y"]
        assert y.dtype == np.float32
        np.testing.assert_array_equal(y, x + x)


@pytest.mark.parametrize(
    ("dtype", "value"),
    [
        (np.int64, np.int32([1, -2])),
        (np.int32, np.int64([1, -2])),
        (np.int64, np.array([True, False])),
        (np.float32, np.float16([0.5, np.nan])),
        (np.float32, np.int64([1, 2**24])),
        (np.float16, [0.5, 2.0]),
        (np.uint8, [0, 255]),
        (np.int64, []),
        (str, np.array(["a", "bc"])),
    ],
)
def test_values_that_convert_without_loss_are_converted(load, dtype, value):
    y = echo(load, dtype, ["n"])(value)
    assert y.dtype == (object if dtype is str else dtype)
    np.testing.assert_array_equal(y, value)


@pytest.mark.parametrize(
    ("dtype", "value"),
    [
        (np.int32, np.int64([2**31])),
        (np.int64, np.float32([1.5])),
        (np.int64, [1.5]),
        (np.uint64, np.int64([-1])),
        (np.float32, np.int64([2**24 + 1])),
        (np.float16, np.float32([0.1])),
        (bool, np.int64([2])),
    ],
)
def test_values_that_would_change_are_refused(load, dtype, value):
    with pytest.raises(hybrid.InputError, match=r"'x' has dtype .* without loss"):
        echo(load, dtype, ["n"])(value)


def test_a_scalar_input_takes_a_number_or_one_element_but_no_more(load):
    run = echo(load, np.int64, [])
    for value in (7, np.int32(7), np.array([7]), [[7]]):
        assert run(value).shape == () and run(value) == 7
    with pytest.raises(hybrid.InputError, match="rank 1"):
        run([7, 8])


def test_an_axis_with_no_stated_range_may_be_empty(network):
    assert network.run_sync({"x": floats(0, 3), "bias": floats(0, 3)})["y"].shape == (0, 3)


def test_outputs_belong_to_the_caller(load):
    b = hybrid.GraphBuilder()
    x = b.input("x", np.float32, ["n", 2])
    y = b.op.Exp(x)
    views = {"view": y.reshape(-1), "wide": x[:1].expand(3, 2), "part": x[1:]}
    network = load(b.build(same=x, y=y, again=y, constant=floats(2), **views))
    given = floats(3, 2)
    first, second = (network.run_sync({"x": given}) for _ in range(2))
    assert list(first) == ["same", "y", "again", "constant", "view", "wide", "part"]
    for one, other in itertools.combinations([given, *first.values(), *second.values()], 2):
        assert not np.shares_memory(one, other)
    for array in first.values():
        array[...] = 0
    for name, array in network.run_sync({"x": given}).items():
        np.testing.assert_array_equal(array, second[name])


def test_an_input_with_a_default_is_a_constant_until_it_is_given(load):
    text = "g (float[n] x, float[1] gain) => (float[n] y) { square = Mul(gain, gain) y = Mul(x, square) }"
    network = load(parse(text, gain=np.float32([2])))
    assert not network.model.tasks_of("square")
    for feeds, expected in [({}, 4), ({"gain": [3]}, 9), ({}, 4)]:
        assert network.run_sync({"x": [1, 1], **feeds})["y"].tolist() == [expected] * 2


def test_sequences_and_optionals_are_lists_and_none(load):
    b = hybrid.GraphBuilder()
    items, extra = b.sequence_input("items", np.float32), b.optional_input("extra", np.float32, ["n"])
    longer = b.cond(
        b.op.OptionalHasElement(extra),
        lambda: b.op.SequenceInsert(items, b.op.OptionalGetElement(extra)),
        lambda: items,
    )
    network = load(b.build(longer=longer, extra_again=extra))
    given = [floats(2)]
    outputs = network.run_sync({"items": given})
    assert outputs["extra_again"] is None and outputs["longer"] is not given
    assert len(outputs["longer"]) == 1 and not np.shares_memory(outputs["longer"][0], given[0])
    outputs = network.run_sync({"items": [], "extra": [1, 2]})
    assert [item.tolist() for item in outputs["longer"]] == [[1, 2]]
    with pytest.raises(hybrid.InputError, match="takes a list"):
        network.run_sync({"items": floats(2)})


async def test_a_closed_network_refuses_runs(load):
    feeds = {"x": floats(1, 3), "bias": floats(1, 3)}
    with load(parse(ADD)) as blocking:
        blocking.run_sync(feeds)
    async with await hybrid.load_async(parse(ADD)) as awaited:
        await awaited.run(feeds)
    with pytest.raises(hybrid.HybridError, match="closed"):
        blocking.run_sync(feeds)
    with pytest.raises(hybrid.HybridError, match="closed"):
        await awaited.run(feeds)
