"""Files that are damaged or hostile, and saves that fail."""

import copy
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import hybrid
from hybrid import ModelError, PackedFile, cache
from tests.checks.fuzzing.mutations import places
from tests.packed.packing import KEY, Parts, gain_of, holding, scaled
from tests.packed.samples import everything
from tests.runtime.support import ORACLE


@pytest.fixture
def parts(path):
    hybrid.load(scaled()).save(path)
    return Parts(path)


def flipped(data, position):
    return data[:position] + bytes([data[position] ^ 1]) + data[position + 1 :]


@pytest.mark.parametrize("key", [None, KEY], ids=["plain", "encrypted"])
def test_every_altered_byte_and_every_cut_is_noticed(path, key):
    hybrid.save({"a": scaled(2), "b": scaled(3)}, path, key=key)
    data = path.read_bytes()
    assert gain_of(hybrid.load(data, key=key)) == 2
    for position in range(len(data)):
        problem = "magic number|no ONNX|not encrypted" if position < 8 else "altered|version|cut short"
        with pytest.raises(ModelError, match=problem):
            hybrid.load(flipped(data, position), key=key)
        if position >= 8:
            with pytest.raises(ModelError, match="cut short"):
                hybrid.load(data[:position], key=key)


def test_a_file_that_is_altered_after_it_was_cached_is_refused(path, monkeypatch):
    monkeypatch.setattr(cache, "REMEMBER_FROM_BYTES", 0)
    monkeypatch.setattr(cache, "SETTLED_NS", 0)
    hybrid.save(scaled(), path)
    assert gain_of(hybrid.load(path)) == 2
    data = path.read_bytes()
    path.write_bytes(flipped(data, data.index(np.float32(2).tobytes())))
    with pytest.raises(
        ModelError, match=r"model.hybrid is damaged or was altered: the checksum of bytes \d+"
    ):
        hybrid.load(path)


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        (lambda data: b"", "is empty"),
        (lambda data: data[:5], "cut short: it ends inside its header"),
        (lambda data: data[:200], r"cut short: it has 200 of \d+ bytes"),
        (lambda data: data + b"\0", "and its header says"),
        (lambda data: b"PK" + data[2:], "does not start with the magic number"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (lambda data: data[:8] + b"\x02\0\0\0", "format version 2, and this release reads up to version 1"),
    ],
)
def test_the_error_says_what_is_wrong(path, change, problem):
    hybrid.save(scaled(), path)
    path.write_bytes(change(path.read_bytes()))
    with pytest.raises(ModelError, match=problem):
        hybrid.load(path)


def test_a_missing_file_is_a_model_error(path):
    with pytest.raises(ModelError, match=r"cannot read .*model\.hybrid"):
        hybrid.load(path)


def test_the_manifest_and_the_graph_must_agree_on_its_name(parts):
    parts.model["name"] = "other"
    with pytest.raises(ModelError, match="names a graph 'main', which calls itself 'other'"):
        hybrid.load(parts.write())


def test_saved_tasks_must_belong_to_nodes_unless_they_are_of_another_kind(parts):
    assert parts.model["tasks"] == [{"kind": "kernel", "nodes": [0]}]
    parts.model["tasks"] += [{"kind": "other", "nodes": [9]}, {"kind": "collective", "nodes": [0]}]
    with PackedFile(parts.write()) as file:
        assert [(task.kind, task.nodes) for task in file.tasks()] == [("kernel", (0,)), ("collective", (0,))]
    assert gain_of(hybrid.load(parts.path)) == 2
    parts.model["tasks"] = []
    with pytest.raises(ModelError, match="its task index is empty"):
        hybrid.load(parts.write())
    parts.model["tasks"] = [{"kind": "kernel", "nodes": [1]}]
    parts.model["graphs"][0] |= {"nodes": [], "outputs": [{"name": "y", "value": 0}]}
    with pytest.raises(ModelError, match="task 0 belongs to node 1, but there are 0 nodes"):
        hybrid.load(parts.write())


@pytest.mark.parametrize(
    "options", [{"keep_dtype": "names.txt"}, {"threads": 9999}, {"key": 1}, {"opt_level": 7}]
)
def test_a_file_cannot_set_what_is_the_callers_or_name_another_file(parts, options):
    parts.manifest["models"][0]["options"] = options
    with pytest.raises(ModelError, match=f"malformed: .*{next(iter(options))}"):
        hybrid.load(parts.write())


def test_a_rewrite_that_no_longer_exists_need_not_be_disabled(parts):
    parts.manifest["models"][0]["options"] = {"disable_rewrites": ["long_gone"]}
    assert gain_of(hybrid.load(parts.write())) == 2


@pytest.mark.parametrize("op", ["append", "matmul", "python", "While"])
def test_a_file_cannot_reach_internal_operators(parts, op):
    parts.model["graphs"][0]["nodes"][0]["op"] = op
    with pytest.raises(ModelError, match=f"there is no operator '{op}'"):
        hybrid.load(parts.write())


@pytest.mark.parametrize(("calls", "problem"), [(2, "max_expanded_nodes"), (1, "max_depth")])
def test_calls_cannot_multiply_or_nest_without_bound(parts, calls, problem):
    graphs = parts.model["graphs"]
    for _ in range(100 // calls):
        nodes = [{"name": "", "call": len(graphs) - 1, "inputs": [k], "outputs": [""]} for k in range(calls)]
        graphs.append(
            graphs[0] | {"constants": [], "nodes": nodes, "outputs": [{"name": "y", "value": calls}]}
        )
    with pytest.raises(ModelError, match=problem):
        hybrid.load(parts.write())


@pytest.mark.parametrize(
    ("size", "problem"),
    [
        (1 << 40, "claims to hold 1,099,511,627,776 bytes"),
        (4095, "longer than its shape"),
        (4097, "shorter than its shape"),
    ],
)
def test_a_compressed_tensor_cannot_lie_about_its_size(path, size, problem):
    hybrid.save(holding(w=np.zeros(4096, np.uint8)), path, enable_compress_weight=True)
    parts = Parts(path)
    parts.tables["chunks"][0]["size"], parts.tables["tensors"][0]["shape"] = size, [size]
    with pytest.raises(ModelError, match=problem):
        hybrid.load(parts.write())


def test_a_boolean_must_be_zero_or_one(path):
    hybrid.save(holding(w=np.array([True])), path)
    parts = Parts(path)
    parts.blocks[parts.tables["chunks"][0]["block"]] = b"\x02"
    with pytest.raises(ModelError, match="neither 0 nor 1"):
        hybrid.load(parts.write())


def test_nonsense_anywhere_in_the_json_gives_a_model_error_or_a_model(path):
    hybrid.save(everything(), path, enable_compress_weight=True)
    parts, refused = Parts(path), 0
    nonsense = [None, -1, 1 << 70, 1.5, "x", [], [[]], {}, {"graph": 0}, True, 0, 3]
    spots = [*places(parts.manifest), *places(parts.model), *places(parts.tables)]
    rng = np.random.default_rng(int(os.environ.get("HYBRID_TEST_SEED", 0)))
    for spot in rng.integers(
        len(spots), size=(tries := 10 * int(os.environ.get("HYBRID_TEST_EXAMPLES", 25)))
    ):
        holder, key = spots[spot]
        original, holder[key] = holder[key], copy.deepcopy(nonsense[rng.integers(len(nonsense))])
        try:
            hybrid.load(parts.write(), ops={"python::negative": np.negative}, **ORACLE)
        except (ModelError, hybrid.OptionError):
            refused += 1
        holder[key] = original
    assert tries / 2 < refused < tries


KILLED_SAVE = """
import os, signal, sys
import hybrid
from tests.packed.packing import scaled

graph = hybrid.read_graph(scaled(3))
hybrid.save(graph, sys.argv[1] + ".warm")
with open(sys.argv[1], "rb") as file:
    old = file.read()

def kill_at_event(frame, event, function):
    global left
    if event == "c_return" and function.__name__ in ("open", "write", "seek", "flush", "fsync", "replace"):
        left -= 1
        if not left:
            os.kill(os.getpid(), signal.SIGKILL)

for left in range(1, 1000):
    if not (child := os.fork()):
        sys.setprofile(kill_at_event)
        hybrid.save(graph, sys.argv[1])
        os._exit(0)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    with open(sys.argv[1], "rb") as file, open(sys.argv[1] + ".warm", "rb") as new:
        print(status, {old: "old", new.read(): "new"}[file.read()])
    if not status:
        break
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_save_that_is_killed_after_any_step_leaves_a_whole_file(path):
    hybrid.save(scaled(2), path)
    command = [sys.executable, "-c", KILLED_SAVE, path]
    lines = subprocess.check_output(command, cwd=Path(__file__).parents[2], text=True).splitlines()
    assert lines[-2:] == [f"{-signal.SIGKILL} new", "0 new"]
    assert len(lines) > 12 and set(lines[:-2]) == {f"{-signal.SIGKILL} old"}


def test_a_save_that_fails_leaves_only_the_old_file(path):
    def encode(name, array):
        raise KeyboardInterrupt

    hybrid.save(scaled(2), path)
    with pytest.raises(KeyboardInterrupt):
        hybrid.save(scaled(3), path, encode=encode)
    assert list(path.parent.iterdir()) == [path] and gain_of(hybrid.load(path)) == 2


def test_saving_keeps_permissions_follows_links_and_replaces_only_files(path, tmp_path):
    hybrid.save(scaled(2), path)
    path.chmod(0o600)
    (link := tmp_path / "link.hybrid").symlink_to(path)
    hybrid.save(scaled(3), link)
    assert link.is_symlink() and gain_of(hybrid.load(path)) == 3 and path.stat().st_mode & 0o777 == 0o600
    with pytest.raises(OSError, match="not a regular file"):
        hybrid.save(scaled(), tmp_path)
    with pytest.raises(FileNotFoundError, match=r"nowhere/model\.hybrid"):
        hybrid.save(scaled(), tmp_path / "nowhere" / "model.hybrid")
