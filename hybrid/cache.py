"""The private folder of built models, and the digests that key it.

Entries hold pickles and machine code, so only files that belong to this user, and that nobody else
can write, are read. Nothing here fails: a cache that cannot be used only makes loading slower.
"""

from __future__ import annotations

import hashlib
import io
import os
import stat
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import BinaryIO

import numpy as np

import executors
import graph
from graph.errors import OptionError
from hybrid.log import logger

DEFAULT_BYTES = 8 << 30
MAX_ENTRIES = 4096
# A smaller file is hashed faster than its digest is looked up.
REMEMBER_FROM_BYTES = 1 << 20
# Timestamps can be this coarse, so a file changed more recently could change again unnoticed.
SETTLED_NS = 3 * 10**9
ABANDONED_SECONDS = 24 * 3600
# It follows no link, and does not wait for a pipe's writer.
_READ = os.O_RDONLY | sum(getattr(os, name, 0) for name in ("O_NOFOLLOW", "O_NONBLOCK", "O_BINARY"))


def folder() -> Path:
    if chosen := os.environ.get("HYBRID_CACHE_DIR"):
        return Path(chosen, "plans")
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "hybrid", "plans")


def capacity() -> int:
    text = os.environ.get("HYBRID_CACHE_BYTES", "").strip()
    if text and not text.isdecimal():
        raise OptionError(f"HYBRID_CACHE_BYTES must be a number of bytes, not {text!r}")
    return int(text or DEFAULT_BYTES)


def _is_private(status: os.stat_result) -> bool:
    return not hasattr(os, "geteuid") or (status.st_uid == os.geteuid() and not status.st_mode & 0o022)


def open_private(path: Path | str, directory: int | None = None) -> BinaryIO:
    """Raises OSError unless it is a regular file, and no link to one, that only this user can write."""
    handle = os.open(path, _READ, dir_fd=directory)
    if not (stat.S_ISREG((status := os.fstat(handle)).st_mode) and _is_private(status)):
        os.close(handle)
        raise PermissionError(f"{path} is not a private file")
    return os.fdopen(handle, "rb")


def _open_in_folder(name: str) -> BinaryIO:
    """Opens it in the very folder that was checked, even if someone who owns the path swaps that."""
    if os.open not in os.supports_dir_fd:
        return open_private(folder() / name)
    directory = os.open(folder(), _READ)
    try:
        _require_private_folder(os.fstat(directory))
        return open_private(name, directory)
    finally:
        os.close(directory)


def _require_private_folder(status: os.stat_result) -> None:
    if not (stat.S_ISDIR(status.st_mode) and _is_private(status)):
        raise PermissionError(f"{folder()} is a link, or others can write to it")


def open_entry(name: str) -> BinaryIO | None:
    try:
        file = _open_in_folder(name)
    except OSError:
        return None
    with suppress(OSError):
        os.utime(folder() / name)  # the least recently used go first
    return file


def discard(name: str) -> None:
    with suppress(OSError):
        (folder() / name).unlink()


@contextmanager
def draft(*, or_elsewhere: bool = False) -> Iterator[Path]:
    """A new private file, which is removed unless it is published. Raises OSError if there is no room."""
    try:
        folder().mkdir(0o700, parents=True, exist_ok=True)
        _require_private_folder(folder().lstat())
        if or_elsewhere:  # a large build may be killed time after time, and so never publish
            _evict()
        handle, name = tempfile.mkstemp(".draft", dir=folder())
    except OSError as error:
        logger.info("the compile cache cannot be written: %s", error)
        if not or_elsewhere:
            raise
        handle, name = tempfile.mkstemp(".draft")
    os.close(handle)
    try:
        yield Path(name)
    finally:
        with suppress(OSError):
            os.unlink(name)


def publish(path: Path, name: str) -> None:
    """Makes a finished draft an entry, in one step, and evicts what no longer fits."""
    with suppress(OSError):
        if path.parent.samefile(folder()) and path.stat().st_size <= capacity():
            path.replace(folder() / name)
            _evict()


def _evict() -> None:
    """Drafts count too. Their writers hold them open, and lose only the entry."""
    entries = []
    for entry in os.scandir(folder()):
        with suppress(OSError):
            status = entry.stat()
            is_draft = entry.name.endswith(".draft")
            if is_draft and time.time() - status.st_mtime > ABANDONED_SECONDS:
                discard(entry.name)
            elif entry.name.endswith((".plan", ".digest")) or (is_draft and status.st_size):
                entries.append((status.st_mtime_ns, status.st_size, entry.name))
    room = capacity()
    for position, (_, size, name) in enumerate(sorted(entries, reverse=True)):
        if size > capacity():  # no reason to evict the others
            discard(name)
            continue
        room -= size
        if room < 0 or position >= MAX_ENTRIES:
            discard(name)


def digest(parts: Iterable[bytes | memoryview | str]) -> str:
    total = hashlib.sha256()
    for part in parts:
        data = part.encode(errors="backslashreplace") if isinstance(part, str) else part
        total.update(len(data).to_bytes(8))
        total.update(data)
    return total.hexdigest()


def file_digest(path: Path) -> str:
    """The digest of a file's content. Raises OSError if it cannot be read."""
    with path.open("rb") as file:
        return open_file_digest(file)


def open_file_digest(file: io.BufferedReader) -> str:
    """That of a large file is remembered under its change time, which every write advances and no
    program can set back.
    """

    def identity() -> str:
        s = os.fstat(file.fileno())
        return digest([repr((s.st_dev, s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns))]) + ".digest"

    status, name = os.fstat(file.fileno()), identity()
    settled = os.name == "posix" and time.time_ns() - status.st_ctime_ns > SETTLED_NS
    remember = settled and status.st_size >= REMEMBER_FROM_BYTES
    if remember and (entry := open_entry(name)):
        with entry:
            known, _, checksum = entry.read().decode(errors="replace").partition(" ")
        if digest([known]) == checksum:
            return known
    file.seek(0)
    result = hashlib.file_digest(file, "sha256").hexdigest()
    if remember and identity() == name:
        with suppress(OSError), draft() as note:
            note.write_text(f"{result} {digest([result])}")
            publish(note, name)
    return result


@cache
def code_digest() -> str:
    """Covers the source of the three packages, and the versions that a pickle depends on."""
    parts: list[bytes | str] = [sys.version, np.__version__]
    for package in (graph.__file__, executors.__file__, __file__):
        for root, folders, names in os.walk(os.path.dirname(package)):
            folders[:] = sorted(name for name in folders if name != "__pycache__")
            for name in sorted(names):
                if name.endswith((".py", ".pyc")):
                    parts += [name, Path(root, name).read_bytes()]
    return digest(parts)
