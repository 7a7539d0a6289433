"""The outer layer of a packed file: a header, blocks of bytes, and a manifest that lists them.

The header's checksum covers the manifest, which holds that of each block. Blocks are read, not mapped,
so that what has been checked cannot change when someone overwrites the file.
"""

from __future__ import annotations

import hashlib
import hmac
import io
import os
import shutil
import struct
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from graph.errors import ModelError
from graph.impostors import refuse_impostor
from hybrid.packed.cipher import ALIGNMENT, OVERHEAD, Cipher, Forged, aligned_buffer, derive, steps
from hybrid.packed.fields import each, expect, from_json, natural, pick, to_json, well_formed
from hybrid.packed.keys import Key, fetch

SUFFIX = ".hybrid"
MAGIC = b"\x89HYBRID\n"
VERSION = 1
PLAIN, AES_256_GCM = 0, 1
# The magic, the version, the cipher, the manifest's offset and length, the salt and the key check.
FIELDS = struct.Struct("<8sIIQQ32s32s")
HEADER_BYTES = FIELDS.size + 32  # and then the checksum
MAX_MANIFEST_BYTES = 64 << 20
CONTENT_KEY, KEY_CHECK, CACHE_KEY = b"hybrid content", b"hybrid key check", b"hybrid cache"


def is_packed(source: object) -> bool:
    if isinstance(source, bytes):
        return source.startswith(MAGIC)
    if not isinstance(source, Path):
        return False
    with suppress(OSError):
        if source.suffix != SUFFIX and source.is_file():  # a pipe can be read only once
            with source.open("rb", buffering=0) as file:
                return file.read(len(MAGIC)) == MAGIC
    return source.suffix == SUFFIX


def _label(offset: int) -> bytes:
    return offset.to_bytes(8, "little")


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[io.BufferedWriter]:
    """A new file that takes the place of `path` in one step, once all of it is on the disk."""
    target = Path(os.path.realpath(path))
    if target.exists() and not target.is_file():
        raise OSError(f"{path} is not a regular file")
    draft = target.with_name(f".{target.name[:32]}.{os.urandom(6).hex()}.partial")
    try:
        file = draft.open("xb")
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
    try:
        with file:
            with suppress(FileNotFoundError):
                shutil.copymode(target, draft)
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


class Writer:
    def __init__(self, file: io.BufferedWriter, key: bytes | None) -> None:
        self._file = file
        self._salt = bytes(32) if key is None else os.urandom(32)
        self._check = bytes(32) if key is None else derive(key, self._salt, KEY_CHECK)
        self._cipher = None if key is None else Cipher(derive(key, self._salt, CONTENT_KEY))
        self._blocks: list[dict[str, Any]] = []
        file.write(bytes(HEADER_BYTES))

    @property
    def size(self) -> int:
        return self._file.tell()

    def _stored(self, parts: Iterable[memoryview]) -> Iterable[bytes | memoryview]:
        return parts if self._cipher is None else self._cipher.seal(parts, _label(self.size))

    def add(self, parts: Iterable[memoryview]) -> int:
        """Writes the parts as one block, and gives its number."""
        offset, checksum = self.size, hashlib.sha256()
        for part in self._stored(parts):
            checksum.update(part)
            self._file.write(part)
        self._blocks.append({"offset": offset, "length": self.size - offset, "sha256": checksum.hexdigest()})
        self._file.write(bytes(-self.size % ALIGNMENT))
        return len(self._blocks) - 1

    def add_json(self, item: Any) -> int:
        return self.add([memoryview(to_json(item))])

    def finish(self, manifest: Mapping[str, Any]) -> int:
        """Gives the size of the file."""
        stored = b"".join(self._stored([memoryview(to_json({**manifest, "blocks": self._blocks}))]))
        if len(stored) > MAX_MANIFEST_BYTES:
            raise ModelError(f"the options and metadata take more than {MAX_MANIFEST_BYTES} bytes")
        cipher, offset = PLAIN if self._cipher is None else AES_256_GCM, self.size
        fields = FIELDS.pack(MAGIC, VERSION, cipher, offset, len(stored), self._salt, self._check)
        self._file.write(stored)
        self._file.seek(0)
        self._file.write(fields + hashlib.sha256(fields + stored).digest())
        return offset + len(stored)


class _Block(NamedTuple):
    offset: int
    length: int
    sha256: str


class Reader:
    """Opening reads only the header and the manifest. `checksum` stands for the whole file as it was saved."""

    def __init__(self, source: Path | bytes, key: Key | None) -> None:
        self.label = "the data" if isinstance(source, bytes) else str(source)
        try:
            self.file = io.BytesIO(source) if isinstance(source, bytes) else source.open("rb")
            self.size = self.file.seek(0, os.SEEK_END)
        except OSError as error:
            raise ModelError(f"cannot read {self.label}: {error.strerror or error}") from error
        self._seeking = threading.Lock()
        self._cipher: Cipher | None = None
        self.cache_cipher: Cipher | None = None
        try:
            self._open(key)
        except BaseException:
            self.file.close()
            raise
        self._unchecked = set(range(len(self.blocks)))

    def _damaged(self, problem: str) -> ModelError:
        return ModelError(f"{self.label} is damaged or was altered: {problem}")

    def _open(self, key: Key | None) -> None:
        header = bytes(self._read(0, min(self.size, HEADER_BYTES)))
        refuse_impostor(self.label, header)
        if not MAGIC.startswith(header[: len(MAGIC)]):
            raise ModelError(f"{self.label} is no {SUFFIX} file: it does not start with the magic number")
        if (version := int.from_bytes(header[8:12], "little")) > VERSION:
            raise ModelError(
                f"{self.label} has format version {version}, and this release reads up to version {VERSION}: "
                "upgrade hybrid-executor"
            )
        if len(header) < HEADER_BYTES:
            raise ModelError(f"{self.label} is cut short: it ends inside its header")
        _, self.version, cipher, offset, length, salt, check = FIELDS.unpack_from(header)
        if not version or offset < HEADER_BYTES or length > MAX_MANIFEST_BYTES:
            raise self._damaged("its header is impossible")
        if self.size < offset + length:
            raise ModelError(f"{self.label} is cut short: it has {self.size} of {offset + length} bytes")
        if self.size > offset + length:
            raise self._damaged(f"it has {self.size} bytes, and its header says {offset + length}")
        stored, self.checksum = self._read(offset, length), header[FIELDS.size :]
        if hashlib.sha256(header[: FIELDS.size] + stored).digest() != self.checksum:
            raise self._damaged("the checksum of its header and manifest does not match")
        self.salt: bytes = salt
        self._unlock(cipher, key, salt, check)
        with well_formed(self.label):
            self.manifest = from_json(self._opened(stored, offset))
            self._list_blocks(offset)

    def _list_blocks(self, limit: int) -> None:
        self.blocks: list[_Block] = []
        end = HEADER_BYTES
        for entry in each(self.manifest["blocks"], dict):
            block = _Block(natural(entry["offset"]), natural(entry["length"]), expect(entry["sha256"], str))
            if block.offset != end:
                raise ValueError(f"block {len(self.blocks)} does not follow the one before it")
            self.blocks.append(block)
            end += block.length + -block.length % ALIGNMENT
        if end != limit:
            raise ValueError("its blocks do not end where its manifest starts")

    def _unlock(self, cipher: int, key: Key | None, salt: bytes, check: bytes) -> None:
        if cipher == PLAIN:
            return refuse_key(self.label, key)
        if cipher != AES_256_GCM:
            raise self._damaged(f"there is no cipher {cipher}")
        if key is None:
            raise ModelError(f"{self.label} is encrypted: give its key, with key=, --key_file or --key_env")
        secret = fetch(key)
        if not hmac.compare_digest(derive(secret, salt, KEY_CHECK), check):
            raise ModelError(f"the key is wrong: {self.label} was encrypted with another")
        self._cipher = Cipher(derive(secret, salt, CONTENT_KEY))
        self.cache_cipher = Cipher(derive(secret, salt, CACHE_KEY))

    def _read(self, offset: int, length: int) -> memoryview:
        data = aligned_buffer(length)
        with self._seeking:
            self.file.seek(offset)
            if self.file.readinto(data) < length:
                raise ModelError(f"{self.label} was cut short while it was being read")
        return data.toreadonly()

    def _opened(self, stored: memoryview, offset: int) -> memoryview:
        try:
            return stored if self._cipher is None else self._cipher.open(stored, _label(offset))
        except Forged:
            raise self._damaged("it fails authentication") from None

    def _checked(self, number: int) -> memoryview:
        offset, length, expected = self.blocks[number]
        data, checksum = self._read(offset, length + -length % ALIGNMENT), hashlib.sha256()
        for part in steps(data[:length]):  # so that Ctrl-C is seen
            checksum.update(part)
        if checksum.hexdigest() != expected or any(data[length:]):
            raise self._damaged(f"the checksum of bytes {offset} to {offset + len(data)} does not match")
        self._unchecked.discard(number)
        return data[:length]

    def length(self, number: Any) -> int:
        """Of a block's content."""
        return pick(self.blocks, number, "block").length - (0 if self._cipher is None else OVERHEAD)

    def block(self, number: Any) -> memoryview:
        offset = pick(self.blocks, number, "block").offset
        return self._opened(self._checked(number), offset)

    def check_the_rest(self) -> None:
        for number in sorted(self._unchecked):
            self._checked(number)


def refuse_key(label: str, key: Key | None) -> None:
    """Whoever gives a key relies on it to tell the model from a substitute."""
    if key is not None:
        raise ModelError(f"a key was given, but {label} is not encrypted")
