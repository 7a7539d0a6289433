"""The cache's file format: named pickles whose arrays are mapped from the file, not read.

The file is a run of 64-byte-aligned spans, then a JSON index with a checksum for each span, then a
footer. A section is checked when it is loaded, so one that is never wanted is never touched.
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

ALIGNMENT = 64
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


def write(path: Path, sections: Mapping[str, Any]) -> None:
    """An array that several sections share is stored once."""
    views = {name: pickled(item) for name, item in sections.items()}
    spans: dict[tuple[int, int], tuple[int, int, int]] = {}
    with path.open("wb") as file:

        def store(view: memoryview) -> tuple[int, int, int]:
            key = np.frombuffer(view, np.uint8).ctypes.data, len(view)
            if key not in spans:
                file.write(bytes(-file.tell() % ALIGNMENT))
                spans[key] = file.tell(), len(view), zlib.crc32(view)
                file.write(view)
            return spans[key]

        index = json.dumps({name: list(map(store, parts)) for name, parts in views.items()}).encode()
        file.write(index + FOOTER.pack(len(index), zlib.crc32(index), MAGIC))


class Archive:
    """A mapped file. It stays readable after its name is replaced or removed."""

    def __init__(self, file: BinaryIO) -> None:
        try:
            self._map = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            self._data = memoryview(self._map)
            length, checksum, magic = FOOTER.unpack(self._data[-FOOTER.size :])
        except (ValueError, struct.error) as error:
            raise Damaged from error
        index = self._data[-FOOTER.size - length : -FOOTER.size]
        if magic != MAGIC or zlib.crc32(index) != checksum:
            raise Damaged
        self._index: dict[str, list[list[int]]] = json.loads(bytes(index))

    def load(self, name: str) -> Any:
        views = []
        for offset, length, checksum in self._index[name]:
            views.append(self._data[offset : offset + length])
            if offset + length > len(self._data) or self._checksum(offset, offset + length) != checksum:
                raise Damaged
        return pickle.loads(views[0], buffers=views[1:])

    def _checksum(self, start: int, end: int) -> int:
        """Leaves an array unmapped, since it may be a table or a kernel variant of which runs read little."""
        release = end - start > 1 << 16 and hasattr(mmap, "MADV_DONTNEED")
        checksum = 0
        for offset in range(start, end, CHUNK):
            stop = min(offset + CHUNK, end)
            checksum = zlib.crc32(self._data[offset:stop], checksum)
            if release:
                page = offset - offset % mmap.PAGESIZE
                self._map.madvise(mmap.MADV_DONTNEED, page, stop - page)
        return checksum
