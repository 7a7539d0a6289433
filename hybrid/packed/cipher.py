"""AES-256-GCM, for packed files and for their entries in the compile cache.

`cryptography` is imported on first use, so that a plain model does not wait for it.
"""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator

import numpy as np
from attrs import field, frozen

NONCE, TAG = 12, 16
OVERHEAD = NONCE + TAG
ALIGNMENT = 64
STEP = 4 << 20


class Forged(Exception):
    """The data was not sealed with this key and label, or has changed since."""


def aligned_buffer(size: int) -> memoryview:
    memory = np.empty(size + ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % ALIGNMENT
    return memory[start : start + size].data


def steps(data: memoryview) -> Iterator[memoryview]:
    return (data[start : start + STEP] for start in range(0, len(data), STEP))


def derive(key: bytes, salt: bytes, purpose: bytes) -> bytes:
    from cryptography.hazmat.primitives.hashes import SHA256
    from cryptography.hazmat.primitives.kdf.hkdf import HKDF

    return HKDF(SHA256(), 32, salt, purpose).derive(key)


@frozen
class Cipher:
    """A sealed message is a random nonce, the ciphertext and the tag. Its label is authenticated too."""

    key: bytes = field(repr=False)

    def seal(self, parts: Iterable[memoryview], label: bytes) -> Iterator[bytes]:
        from cryptography.hazmat.primitives import ciphers

        nonce = os.urandom(NONCE)
        encryptor = ciphers.Cipher(ciphers.algorithms.AES(self.key), ciphers.modes.GCM(nonce)).encryptor()
        encryptor.authenticate_additional_data(label)
        yield nonce
        for part in parts:
            yield from map(encryptor.update, steps(part))
        yield encryptor.finalize() + encryptor.tag

    def open(self, sealed: memoryview, label: bytes) -> memoryview:
        from cryptography.exceptions import InvalidTag
        from cryptography.hazmat.primitives import ciphers

        if len(sealed) < OVERHEAD:
            raise Forged
        mode = ciphers.modes.GCM(bytes(sealed[:NONCE]), bytes(sealed[-TAG:]))
        decryptor = ciphers.Cipher(ciphers.algorithms.AES(self.key), mode).decryptor()
        decryptor.authenticate_additional_data(label)
        plain, done = aligned_buffer(len(sealed)), 0  # `update_into` wants room for a block more
        for part in steps(sealed[NONCE:-TAG]):
            done += decryptor.update_into(part, plain[done:])
        try:
            decryptor.finalize()
        except InvalidTag:
            raise Forged from None
        return plain[:done].toreadonly()
