import asyncio
import multiprocessing
import os
import pickle
import sys
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import pytest

import hybrid
from hybrid import cache
from hybrid.packed import keys
from tests.runtime.support import assert_close, begin, floats, heavy, heavy_in_numpy, parse

KEY = bytes(range(100, 132))
PATIENCE = 120


def dense(width):
    b, x = begin("rows", width)
    return b.build(y=heavy(x))


def copied(network):
    return pickle.loads(pickle.dumps(network))


def entries():
    return set(cache.folder().glob("*.plan"))


async def doubled(x):
    return x * 2


def mapped_entries():
    return Path("/proc/self/maps").read_text() if sys.platform == "linux" else None


def serve(network, x, pipe):
    answers = (
        network.run_sync({"x": x}),
        asyncio.run(network.run({"x": x})),
        network.submit({"x": x}).result(),
    )
    pipe.send(([outputs["y"] for outputs in answers], mapped_entries()))


def in_a_child(method, network, x):
    context = multiprocessing.get_context(method)
    ours, theirs = context.Pipe()
    child = context.Process(target=serve, args=(network, x, theirs))
    child.start()
    theirs.close()
    try:
        assert ours.poll(PATIENCE)
        return ours.recv()
    finally:
        child.kill()
        child.join()


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_network_that_has_run_works_in_a_child_which_maps_the_same_weights(method, tmp_path, monkeypatch):
    monkeypatch.setenv("HYBRID_CACHE_DIR", str(tmp_path))
    network, x = hybrid.load(dense(512), threads=2), floats(256, 512) / 32
    network.run_sync({"x": x}), asyncio.run(network.run({"x": x})), network.submit({"x": x}).result()
    (entry,) = entries()
    answers, mapped = in_a_child(method, network, x)
    for y in answers:
        assert_close(y, heavy_in_numpy(x))
    assert entries() == {entry}
    assert mapped is None or str(entry) in mapped


def test_a_copy_keeps_options_and_functions_but_starts_its_state_afresh():
    b, x = begin("n")
    total = b.variable("total", 0.0)
    total.assign(total.value + b.python(doubled, x, signature="T[n] -> T[n]").sum())
    graph = b.build(total=total.value, noise=b.op.RandomNormalLike(x))
    network = hybrid.load(graph, seed=3, input_shape_range="x:[1~2]")
    first = network.run_sync({"x": [1, 2]})
    copy = copied(copied(network))
    again = copy.run_sync({"x": [1, 2]})
    assert again["total"] == 6 and np.array_equal(again["noise"], first["noise"])
    with pytest.raises(hybrid.ShapeRangeError):
        copy.run_sync({"x": [1, 2, 3]})


def test_a_network_of_a_model_built_by_hand_keeps_its_own_options():
    b, x = begin(3)
    model = hybrid.HybridModelBuilder(b.build(y=b.op.RandomNormalLike(x)), executor="host").build()
    network, feeds = hybrid.Network(model, seed=5), {"x": floats(3)}
    assert np.array_equal(copied(network).run_sync(feeds)["y"], network.run_sync(feeds)["y"])


@pytest.mark.parametrize("same_cache", [True, False])
def test_a_pickle_does_not_depend_on_the_files_of_its_model(tmp_path, monkeypatch, same_cache):
    def write(scale):
        model = parse("m (float[4] x) => (float[4] y) { y = Mul(x, w) }", w=np.full(4, scale, np.float32))
        (tmp_path / "w").unlink(missing_ok=True)
        onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, location="w", size_threshold=0)
        return tmp_path / "m.onnx"

    def scale_of(network):
        return network.run_sync({"x": np.ones(4)})["y"][0]

    data = pickle.dumps(hybrid.load(write(2)))
    if not same_cache:
        monkeypatch.setenv("HYBRID_CACHE_DIR", str(tmp_path / "another machine"))
    path = write(3)
    for _ in range(2):
        assert scale_of(pickle.loads(data)) == 2
        assert scale_of(hybrid.load(path)) == 3


@pytest.fixture
def encrypted(tmp_path):
    hybrid.save(dense(16), tmp_path / "m.hybrid", key=KEY)
    return tmp_path / "m.hybrid"


def test_an_encrypted_network_pickles_as_ciphertext_and_its_key_function(encrypted, tmp_path, monkeypatch):
    monkeypatch.setenv("MODEL_KEY", KEY.hex())
    data = pickle.dumps(hybrid.load(encrypted, key=partial(keys.from_environment, "MODEL_KEY")))
    os.unlink(encrypted)
    monkeypatch.setenv("HYBRID_CACHE_DIR", str(tmp_path / "another machine"))
    x = floats(2, 16)
    assert_close(copied(pickle.loads(data)).run_sync({"x": x})["y"], heavy_in_numpy(x))
    assert entries()
    for written in (data, *map(Path.read_bytes, entries())):
        assert not any(secret in written for secret in (KEY, floats(16, 16)[0].tobytes(), b"Tanh"))
    monkeypatch.setenv("MODEL_KEY", bytes(32).hex())
    with pytest.raises(hybrid.ModelError, match="key is wrong"):
        pickle.loads(data)


@pytest.mark.parametrize("key", [KEY, lambda: KEY, partial(bytes, KEY), partial(bytes.fromhex, KEY.hex())])
def test_an_encrypted_network_refuses_to_pickle_its_key(encrypted, key):
    with pytest.raises(pickle.PicklingError, match="encrypted"):
        pickle.dumps(hybrid.load(encrypted, key=key))


def test_a_network_that_calls_a_decrypted_graph_refuses_to_pickle(encrypted):
    b, x = begin("rows", 16)
    with pytest.raises(pickle.PicklingError, match="encrypted"):
        pickle.dumps(hybrid.load(b.build(y=b.call(hybrid.read_graph(encrypted, key=KEY), x))))
