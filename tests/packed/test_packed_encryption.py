"""Keys, and what an encrypted model leaves on the disk."""

import hashlib
import json
import tempfile

import numpy as np
import pytest
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

import hybrid
from hybrid import ModelError, OptionError, cache, store
from hybrid.cli import main
from hybrid.worker import Job
from tests.packed.packing import HEADER, KEY, gain_of, scaled
from tests.runtime.support import assert_close

SECRET = np.float32(1234.5678)
# Any layout of the weights, however it is prepacked, has two of them side by side.
TELLTALES = [b"confidential", SECRET.tobytes() * 2]


@pytest.fixture
def locked(path):
    hybrid.save(scaled(), path, key=KEY)
    return path


def test_the_key_is_bytes_or_a_function_that_fetches_them(path):
    calls = []
    hybrid.load(scaled()).save(path, key=lambda: KEY)
    assert gain_of(hybrid.load(path, key=KEY)) == 2
    assert gain_of(hybrid.load(path, key=lambda: calls.append(1) or KEY)) == 2 and calls == [1]
    assert [node.op for node in hybrid.read_graph(path, key=KEY).nodes] == ["MatMul"]


def test_a_missing_or_wrong_key_is_named_even_with_a_warm_cache(locked):
    hybrid.load(locked, key=KEY)
    with pytest.raises(ModelError, match="is encrypted: give its key"):
        hybrid.load(locked)
    with pytest.raises(ModelError, match="the key is wrong"):
        hybrid.load(locked, key=bytes(32))


@pytest.mark.parametrize("key", [b"hunter2", "hunter2" * 4 + "1234", lambda: "hunter2", b""])
def test_a_malformed_key_is_refused_without_being_shown(locked, key):
    for attempt in (lambda: hybrid.load(locked, key=key), lambda: hybrid.save(scaled(), locked, key=key)):
        with pytest.raises(OptionError, match="key must be 32 bytes") as caught:
            attempt()
        assert "hunter2" not in str(caught.value)


def test_an_error_of_the_key_function_reaches_the_caller(locked):
    with pytest.raises(KeyError, match="vault"):
        hybrid.load(locked, key=lambda: {}["vault"])


def test_a_plain_model_cannot_stand_in_for_an_encrypted_one(path):
    hybrid.save(scaled(), path)
    for source in (path, scaled()):
        with pytest.raises(ModelError, match=r"a key was given, but .* is not encrypted"):
            hybrid.load(source, key=KEY)


def test_the_file_is_aes_gcm_as_specified_and_never_the_same_twice(locked):
    data = locked.read_bytes()
    _, _, cipher, offset, length, salt, _ = HEADER.unpack_from(data)
    gcm = AESGCM(HKDF(SHA256(), 32, salt, b"hybrid content").derive(KEY))

    def opened(offset, length, **_):
        return gcm.decrypt(data[offset:][:12], data[offset:][12:length], offset.to_bytes(8, "little"))

    blocks = json.loads(opened(offset, length))["blocks"]
    assert cipher == 1 and (2 * np.eye(4, dtype="<f4")).tobytes() in [opened(**block) for block in blocks]
    assert len({data[block["offset"] :][:12] for block in blocks}) == len(blocks)
    hybrid.save(scaled(), locked, key=KEY)
    assert HEADER.unpack_from(locked.read_bytes())[5] != salt


def test_an_alteration_with_a_mended_checksum_fails_authentication(locked):
    data = bytearray(locked.read_bytes())
    data[-20] ^= 1
    data[96:128] = hashlib.sha256(data[:96] + data[HEADER.unpack_from(data)[3] :]).digest()
    with pytest.raises(ModelError, match="fails authentication"):
        hybrid.load(data, key=KEY)


def confidential():
    """It needs a second plan for a `z` of one row, and a deferred one for what follows the Squeeze."""
    b = hybrid.GraphBuilder("confidential")
    x, z = b.input("x", np.float32, ["n", 32]), b.input("z", np.float32, ["m", 32])
    weights = np.full((32, 32), SECRET)
    y = b.op.MatMul(x, weights, name="confidential_layer") + z
    return b.build(y=y, later=b.op.MatMul(b.op.Squeeze(y), weights, name="confidential_tail"))


def exercise(network):
    for rows in (2, 1):
        outputs = network.run_sync({"x": np.ones((2, 32)), "z": np.ones((rows, 32))})
        assert_close(outputs["y"], np.full((2, 32), 32 * SECRET + 1))


@pytest.fixture
def written(tmp_path, monkeypatch):
    """Gives the content of every file that has been in the cache or among the temporary files."""
    folders, drafts = [tmp_path / "cache", tmp_path / "temporary"], []
    folders[1].mkdir()
    monkeypatch.setenv("HYBRID_CACHE_DIR", str(folders[0]))
    monkeypatch.setenv("TMPDIR", str(folders[1]))
    monkeypatch.setattr(tempfile, "tempdir", None)
    unlink = cache.os.unlink

    def recording(name):
        with open(name, "rb") as file:
            drafts.append(file.read())
        unlink(name)

    monkeypatch.setattr(cache.os, "unlink", recording)
    return lambda: (
        drafts + [file.read_bytes() for folder in folders for file in folder.rglob("*") if file.is_file()]
    )


def leaks(contents):
    return [telltale for telltale in TELLTALES if any(telltale in data for data in contents)]


def test_a_plain_model_does_show_in_the_cache(path, written):
    hybrid.save(confidential(), path)
    exercise(hybrid.load(path))
    assert leaks([path.read_bytes()]) == leaks(written()) == TELLTALES and len(written()) >= 3


@pytest.mark.parametrize("child_from", [0, 1 << 30], ids=["child", "here"])
def test_an_encrypted_model_is_cached_without_plaintext(path, written, monkeypatch, child_from):
    monkeypatch.setattr(store, "CHILD_FROM_BYTES", child_from)
    hybrid.save(confidential(), path, key=KEY, metadata={"confidential": 1})
    exercise(hybrid.load(path, key=KEY))
    assert not leaks([path.read_bytes(), *written()]) and sum(map(bool, written())) >= 3
    monkeypatch.delattr(Job, "run")
    monkeypatch.delattr(Job, "run_in_child")
    exercise(hybrid.load(path, key=KEY))


def test_no_plaintext_reaches_the_temporary_file_that_stands_in_for_a_cache(path, written, monkeypatch):
    monkeypatch.setattr(store, "CHILD_FROM_BYTES", 0)
    monkeypatch.setenv("HYBRID_CACHE_DIR", str(path))
    hybrid.save(confidential(), path, key=KEY)
    hybrid.load(path, key=KEY)
    assert max(map(len, written())) > 4096 and not leaks(written())


def test_a_graph_that_was_read_from_an_encrypted_file_stays_out_of_the_cache(path, written):
    hybrid.save(confidential(), path, key=KEY)
    graph, b = hybrid.read_graph(path, key=KEY), hybrid.GraphBuilder()
    y, _ = b.call(graph, b.input("x", np.float32, ["n", 32]), b.input("z", np.float32, ["m", 32]))
    exercise(hybrid.load(graph))
    exercise(hybrid.load(b.build(y=y)))
    assert not leaks(written())


def test_a_damaged_sealed_entry_is_built_again(locked, written, tmp_path):
    hybrid.load(locked, key=KEY)
    (entry,) = (tmp_path / "cache").rglob("*.plan")
    entry.write_bytes(bytes(20) + entry.read_bytes()[20:])
    assert gain_of(hybrid.load(locked, key=KEY)) == 2


@pytest.mark.parametrize("command", ["run", "inspect", "profile", "check", "dump"])
def test_every_command_takes_the_key_and_the_graph(path, tmp_path, monkeypatch, capsys, command):
    hybrid.save({"a": scaled(size=4), "b": scaled(size=5)}, path, key=KEY)
    monkeypatch.setenv("MODEL_KEY", KEY.hex())
    arguments = [command, str(path), *(["-o", str(tmp_path / "values")] if command == "dump" else [])]
    assert main(arguments) == 1 and "is encrypted" in capsys.readouterr().err
    assert main([*arguments, "--key_env", "MODEL_KEY", "--graph", "b"]) == 0
    assert ", 5]" in capsys.readouterr().out


@pytest.mark.parametrize(
    "content",
    [KEY, KEY.hex().encode(), b"\xef\xbb\xbf" + KEY.hex().upper().encode() + b"\r\n"],
    ids=["raw", "hex", "windows"],
)
def test_a_key_file_is_raw_or_hexadecimal(locked, tmp_path, content):
    (tmp_path / "key").write_bytes(content)
    assert main(["run", str(locked), "--key_file", str(tmp_path / "key")]) == 0


@pytest.mark.parametrize(
    ("flags", "problem"),
    [
        (["--key_file", "absent"], "cannot read the key file absent"),
        (["--key_file", "model.hybrid"], "must hold 32 bytes or 64 hexadecimal digits"),
        (["--key_env", "abcdef"], "is not set"),
        (["--key_env", "SHORT_KEY"], "must hold 64 hexadecimal digits"),
    ],
)
def test_a_key_that_cannot_be_had_is_explained_and_not_shown(locked, monkeypatch, capsys, flags, problem):
    monkeypatch.chdir(locked.parent)
    monkeypatch.setenv("SHORT_KEY", "abcdef")
    assert main(["run", "model.hybrid", *flags]) == 1
    assert problem in (error := capsys.readouterr().err) and "abcdef" not in error


def test_an_encrypted_model_is_saved_plain_only_on_request(tmp_path):
    locked, copy = tmp_path / "locked.hybrid", tmp_path / "copy.hybrid"
    hybrid.save(scaled(), locked, key=KEY)
    for source in (hybrid.load(locked, key=KEY), hybrid.read_graph(locked, key=KEY)):
        with pytest.raises(hybrid.OptionError, match="came encrypted"):
            hybrid.save(source, copy)
        assert not copy.exists()
    hybrid.load(locked, key=KEY).save(copy, decrypt=True)
    assert list(hybrid.load(copy).model.outputs) == list(hybrid.load(scaled()).model.outputs)
