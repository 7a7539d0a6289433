"""The cache's file format: named pickles whose arrays are mapped from the file, not read.

The file is a run of 64-byte-aligned spans, then a JSON index with a checksum for each span, then a
footer. A section is checked when it is loaded, so one that is never wanted is never touched.
With a cipher, the index and each span are sealed, and loading decrypts them into memory.
"""

from __future__ import annotations

import json
import mmap
import pickle
import struct
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from hybrid.packed.cipher import ALIGNMENT, Cipher, Forged

CHUNK = 8 << 20
MAGIC = b"hybrid\x00\x01"
FOOTER = struct.Struct("<QI8s")  # the length and the checksum of the index, and MAGIC


class Damaged(Exception):
    """The file is not as it was written."""


def pickled(item: Any) -> list[memoryview]:
    """The pickle and then the data of each array, which is not copied."""
    buffers: list[pickle.PickleBuffer] = []
    data = pickle.dumps(item, protocol=5, buffer_callback=buffers.append)
    return [memoryview(data), *(buffer.raw() for buffer in buffers)]


def write(path: Path, sections: Mapping[str, Any], cipher: Cipher | None = None) -> None:
    """An array that several sections share is stored once. The file must exist, and be empty."""
    views = {name: pickled(item) for name, item in sections.items()}
    spans: dict[tuple[int, int], tuple[int, int, int]] = {}
    with path.open("r+b") as file:

        def append(view: memoryview) -> tuple[int, int, int]:
            start, checksum = file.tell(), 0
            for part in [view] if cipher is None else cipher.seal([view], start.to_bytes(8)):
                checksum = zlib.crc32(part, checksum)
                file.write(part)
            return start, file.tell() - start, checksum

        def store(view: memoryview) -> tuple[int, int, int]:
            key = np.frombuffer(view, np.uint8).ctypes.data, len(view)
            if key not in spans:
                file.write(bytes(-file.tell() % ALIGNMENT))
                spans[key] = append(view)
            return spans[key]

        index = json.dumps({name: list(map(store, parts)) for name, parts in views.items()}).encode()
        _, length, checksum = append(memoryview(index))
        file.write(FOOTER.pack(length, checksum, MAGIC))


class Archive:
    """A mapped file. It stays readable after its name is replaced or removed."""

    def __init__(self, file: BinaryIO, cipher: Cipher | None = None) -> None:
        self._cipher = cipher
        try:
            self._map = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            self._data = memoryview(self._map)
            length, checksum, magic = FOOTER.unpack(self._data[-FOOTER.size :])
        except (ValueError, struct.error) as error:
            raise Damaged from error
        if magic != MAGIC:
            raise Damaged
        index = self._span(len(self._data) - FOOTER.size - length, length, checksum)
        self._index: dict[str, list[list[int]]] = json.loads(bytes(index))

    def size(self, name: str) -> int:
        return sum(length for _, length, _ in self._index.get(name, ()))

    def check(self, name: str) -> list[memoryview]:
        if name not in self._index:
            raise Damaged
        return [self._span(*span) for span in self._index[name]]

    def load(self, name: str) -> Any:
        views = self.check(name)
        return pickle.loads(views[0], buffers=views[1:])

    def _span(self, offset: int, length: int, checksum: int) -> memoryview:
        if not 0 <= offset <= len(self._data) - length:
            raise Damaged
        view = self._data[offset : offset + length]
        if self._cipher is not None:
            try:
                plain = self._cipher.open(view, offset.to_bytes(8))
            except Forged:
                raise Damaged from None
            self._release(offset, offset + length)
            return plain
        if self._checksum(offset, offset + length) != checksum:
            raise Damaged
        return view

    def _checksum(self, start: int, end: int) -> int:
        checksum = 0
        for offset in range(start, end, CHUNK):
            stop = min(offset + CHUNK, end)
            checksum = zlib.crc32(self._data[offset:stop], checksum)
            self._release(offset, stop)
        return checksum

    def _release(self, start: int, end: int) -> None:
        """Leaves an array unmapped, since it may be a table or a kernel variant of which runs read little."""
        if end - start > 1 << 16 and hasattr(mmap, "MADV_DONTNEED"):
            page = start - start % mmap.PAGESIZE
            self._map.madvise(mmap.MADV_DONTNEED, page, end - page)
