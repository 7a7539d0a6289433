"""What the tests of packed files share, with a reader and a writer that follow only docs/file-format.md."""

import hashlib
import json
import struct

import numpy as np

import hybrid
from tests.runtime.support import parse

KEY = bytes(range(32))
HEADER = struct.Struct("<8sIIQQ32s32s")


def scaled(gain=2, size=4):
    """A model with one named weight, `w`."""
    text = f"scale (float[n, {size}] x) => (float[n, {size}] y) {{ y = MatMul(x, w) }}"
    return parse(text, w=np.eye(size, dtype=np.float32) * gain)


def gain_of(network, size=4):
    return network.run_sync({"x": np.ones((1, size), np.float32)})["y"][0, 0]


def holding(**weights):
    """A model whose outputs are its weights."""
    return parse(f"g () => ({', '.join(f'float[?] {name}' for name in weights)}) {{}}", **weights)


def reloaded(source, path, **options):
    hybrid.save(source, path)
    return hybrid.load(path, **options)


def assert_identical(actual, expected):
    assert list(actual) == list(expected)
    for name, value in expected.items():
        np.testing.assert_array_equal(actual[name], value, strict=True)


class Parts:
    """An unencrypted file taken apart. `write` puts it together again, with the right checksums."""

    def __init__(self, path):
        data = path.read_bytes()
        offset, length = HEADER.unpack_from(data)[3:5]
        self.path, self.manifest = path, json.loads(data[offset : offset + length])
        self.blocks = [data[block["offset"] :][: block["length"]] for block in self.manifest["blocks"]]
        self._json = self.manifest["models"][0]["block"], self.manifest["weights"]
        self.model, self.tables = (json.loads(self.blocks[number]) for number in self._json)

    def write(self):
        for number, item in zip(self._json, (self.model, self.tables), strict=True):
            self.blocks[number] = json.dumps(item).encode()
        body, listed = b"", []
        for block in self.blocks:
            listed.append(
                {"offset": 128 + len(body), "length": len(block), "sha256": hashlib.sha256(block).hexdigest()}
            )
            body += block + bytes(-len(block) % 64)
        manifest = json.dumps(self.manifest | {"blocks": listed}).encode()
        fields = HEADER.pack(b"\x89HYBRID\n", 1, 0, 128 + len(body), len(manifest), b"", b"")
        self.path.write_bytes(fields + hashlib.sha256(fields + manifest).digest() + body + manifest)
        return self.path
