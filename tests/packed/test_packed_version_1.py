"""Files of format version 1 must open for good. Never regenerate or edit those in `fixtures/`.

They hold `samples.everything`, two `packing.scaled` models, and one Relu under options that between them
use every name. `vocabulary.json` lists what any file may name, and may only grow.
"""

import hashlib
import inspect
import json
from pathlib import Path

import numpy as np
import pytest

import hybrid
from graph.onnx.opsets import _UPGRADES
from graph.registry import operators
from hybrid.options import DEFINITIONS
from hybrid.packed import vocabulary
from tests.packed.packing import KEY, Parts, assert_identical, gain_of
from tests.packed.samples import NIBBLES, SKEWED, everything

FIXTURES = Path(__file__).parent / "fixtures"
PROMISED = json.loads((FIXTURES / "vocabulary.json").read_text())
DIGESTS = {
    "v1-encrypted.hybrid": "53327a202f44d8bc7b94642b4185e5d042da49f9e1f3506042d5295ab303fad9",
    "v1-everything.hybrid": "08840489f953b39f3ec389e05b4759ace1892dd5ffb5d1677d919700317fcf4e",
    "v1-options.hybrid": "5fb8eb285a197ef1fd41a3f15be33dfce166dc3c84336ce29269c24f5b82250b",
}


def test_the_fixtures_are_the_files_that_were_first_saved():
    assert {name: hashlib.sha256((FIXTURES / name).read_bytes()).hexdigest() for name in DIGESTS} == DIGESTS


def check_everything(path):
    network = hybrid.load(path, ops={"python::negative": np.negative})
    x = np.arange(8, dtype=np.float32).reshape(2, 4) - 2
    expected = {
        "called": 6 * x,
        "branch": x + 1,
        "case": x**2 / 4,
        "counted": 3 * x,
        "doubled": np.array(32),
        "scanned": np.float32([np.zeros(4), x[0]]),
        "bits": np.array((~2 & 14 | 1) ^ 1 ^ 1),
        "python": -x,
        "padded": np.float32([0.5, 0.5]),
        "capped": x,
        "words": np.array(["naïve", ""], object),
        "length": np.array(2),
        "present": np.array(False),
        "skewed": SKEWED,
        "nibbles": NIBBLES,
        "count": np.array(11),
    }
    assert_identical(network.run_sync({"x": x, "k": 2, "items": list(x)}), expected)


def test_a_file_with_every_kind_of_node_value_and_coding_opens():
    check_everything(FIXTURES / "v1-everything.hybrid")
    with hybrid.PackedFile(FIXTURES / "v1-everything.hybrid") as file:
        assert file.metadata == {"purpose": "fixture"} and file.tasks()
    chunks = Parts(FIXTURES / "v1-everything.hybrid").tables["chunks"]
    assert {chunk["coding"] for chunk in chunks} == {"raw", "bits", "zstd"}


def test_the_same_graph_survives_a_save_by_this_release(path):
    hybrid.save(everything(), path, enable_compress_weight=True)
    check_everything(path)


def test_an_encrypted_file_of_two_graphs_opens():
    path = FIXTURES / "v1-encrypted.hybrid"
    assert [gain_of(hybrid.load(path, key=KEY, graph=name)) for name in ("double", "triple")] == [2, 3]


@pytest.mark.parametrize("name", ["range", "batches", "sizes", "dims", "bytes", "mixed", "tuned"])
def test_saved_options_keep_their_meaning(name):
    network = hybrid.load(FIXTURES / "v1-options.hybrid", graph=name)
    x = np.arange(12, dtype=np.float32).reshape(1, 3, 2, 2)
    given, expected = x, x.astype(np.float16 if name == "mixed" else np.float32)
    if name == "bytes":
        given, expected = x.transpose(0, 2, 3, 1).astype(np.uint8), x - np.float32([0, 2, 0])[:, None, None]
    assert_identical(network.run_sync({"x": given}), {"y": expected})
    if name not in ("mixed", "tuned"):
        with pytest.raises(hybrid.InputError):
            network.run_sync({"x": given.repeat(5, axis=0)})


def current_operators():
    """The attributes of each operator that a file can name. "**" stands for all those of ONNX's schema."""
    outside = {inside: name for name, inside in (vocabulary.OPERATORS | vocabulary.ATTRIBUTES).items()}
    found = {}
    for name, definition in operators().items():
        if name in outside or not vocabulary.is_internal(name):
            function = getattr(definition, "expand", None) or getattr(definition, "infer", lambda: None)
            parameters = inspect.signature(function).parameters.values()
            found[outside.get(name, name)] = sorted(
                "**" if p.kind is p.VAR_KEYWORD else outside.get(p.name, p.name)
                for p in parameters
                if p.kind in (p.KEYWORD_ONLY, p.VAR_KEYWORD) and p.name != "outputs"
            )
    return found


def names_in(operators, options):
    return {*operators, *(f"{op}.{name}" for op in operators for name in operators[op]), *options}


def test_no_operator_attribute_or_option_that_a_file_can_hold_is_renamed():
    promised = names_in(**PROMISED)
    current = names_in(current_operators(), [name for name, each in DEFINITIONS.items() if each.write])
    lost, new = sorted(promised - current), sorted(current - promised)
    assert not lost, f"saved files use {lost}: keep them, or translate them in hybrid/packed/vocabulary.py"
    assert not new, f"add {new} to fixtures/vocabulary.json, or mark them as internal"


def test_no_operator_has_changed_its_meaning_since_the_opset_of_the_format():
    newest = max(opset for steps in _UPGRADES.values() for opset, _ in steps)
    assert newest <= vocabulary.OPSET, "the decoder must now upgrade the nodes of older files"
