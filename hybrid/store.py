"""Gets a model from the cache, or builds it and puts it there."""

from __future__ import annotations

import io
import os
import pickle
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from attrs import evolve, frozen

from graph.errors import ModelError
from graph.ir import Graph
from graph.limits import Limits
from graph.python import embedded_ops
from hybrid import archive, cache
from hybrid.archive import Archive, Damaged
from hybrid.log import failures_logged, logger, set_level
from hybrid.model import HybridModel, Plan, Variant
from hybrid.options import Options
from hybrid.packed.cipher import Cipher
from hybrid.packed.keys import KEY_BYTES
from hybrid.packed.sources import Packed, graph_of, opened
from hybrid.partition import CUDA, NATIVE
from hybrid.worker import Abort, Job

# A smaller model is built in less time than a child process takes to start.
CHILD_FROM_BYTES = 1 << 20
# An entry's copy of a larger graph is checked only when it is needed, which most runs never do.
CHECKED_GRAPH_BYTES = 1 << 20


class Identity(NamedTuple):
    """What finds a model's cache entry without its file."""

    content: str
    externals: dict[str, str]


@frozen(eq=False)
class CachedSource:
    """Builds the other variants of a model from the graph as it was when the model was loaded."""

    content: str | None  # its digest, where it has one
    is_large: bool
    graph: Callable[[], Graph]
    cipher: Cipher | None = None  # seals the entries of a model that came encrypted
    identity: Identity | None = None
    unlock: tuple[Callable[[], bytes], bytes] | None = None  # the key function and the salt behind `cipher`

    def build(self, options: Options, variant: Variant) -> HybridModel:
        name = self.content and _entry_name(self.content, options, variant, self.cipher)
        found = _look_up(name, self.cipher) or _build(
            Job(self.graph(), options, variant, self.cipher), name, self.is_large
        )
        return evolve(found.model, options=options, source=self)

    def remember(self, key: object, options: Options, build: Callable[[], Plan]) -> Plan:
        name = _entry_name(cache.digest(archive.pickled(key)), options, Variant(), self.cipher)
        if (file := cache.open_entry(name)) is not None:
            with file, suppress(Damaged, OSError):
                stored: Plan = Archive(file, self.cipher).load("plan")
                return stored
        plan = build()
        with suppress(OSError), cache.draft() as path:
            archive.write(path, {"plan": plan}, self.cipher)
            cache.publish(path, name)
        return plan


@frozen(eq=False)
class _Found:
    model: HybridModel
    externals: dict[str, str] | None
    graph: Callable[[], Graph]


def obtain(source: Any, given: Mapping[str, Any], abort: Abort | None = None) -> HybridModel:
    """With `abort`, even a small model is built in a child, where it cannot hold up an event loop."""
    with failures_logged(), opened(source, given) as (source, options):
        set_level(options.log)
        if options.place.type == CUDA:
            from executors.cuda.device import count

            count()  # so that a missing GPU is reported before a long build
        content, is_large = _identify(source)
        is_large = is_large or (abort is not None and content is not None)
        cipher = source.file.reader.cache_cipher if isinstance(source, Packed) else None
        unlock = (given["key"], source.file.reader.salt) if cipher and callable(given["key"]) else None
        if isinstance(source, Graph):
            options = options.with_ops_of(source)
            _require_functions(source, options)
            if came_encrypted(source):  # its key is not at hand, so nothing is kept for another load
                content, cipher = None, Cipher(os.urandom(KEY_BYTES))
        name = content and _entry_name(content, options, Variant(), cipher)
        found = _look_up(name, cipher, source)
        if found is not None and isinstance(source, Path):
            found = evolve(found, graph=partial(_stored_or_read, found, source, content, options.limits))
        logger.info("the model is %s", "in the compile cache" if found else "not cached, so it is built")
        if found is None and isinstance(source, Packed):
            # Read here, so that a child needs neither the key nor a file that may since have been replaced.
            _require_functions(graph := graph_of(source, options.limits), options)
            found = _build(Job(graph, options, Variant(), cipher, abort or Abort()), name, is_large)
        elif found is None:
            job = Job(source, options, Variant(), cipher, abort or Abort())
            found = _build(job, name, is_large, lambda: _identify(source)[0] == content)
    logger.debug("%s", found.model)
    identity = None if content is None or found.externals is None else Identity(content, found.externals)
    return _with_source(found, options, is_large, identity, cipher=cipher, unlock=unlock)


def restore(graph: Graph, options: Options, identity: Identity | None, **secrets: Any) -> HybridModel:
    """The model of an unpickled network. `secrets` are the `cipher` and `unlock` of its `CachedSource`."""
    set_level(options.log)
    cipher: Cipher | None = secrets.get("cipher")
    is_large = sum(map(len, archive.pickled(graph))) >= CHILD_FROM_BYTES
    job = Job(graph, options, Variant(), cipher)
    if identity is None:
        return _with_source(_build(job, None, is_large), options, is_large, None, **secrets)
    name = _entry_name(identity.content, options, Variant(), cipher)
    found = _look_up(name, cipher, identity)
    if found is None:
        # An entry built from the graph lists no external files, so a load of the file must not find it.
        if identity.externals:
            identity = Identity(cache.digest([identity.content, repr(identity.externals)]), {})
            return restore(graph, options, identity, **secrets)
        found = _build(job, name, is_large)
    return _with_source(found, options, is_large, identity, **secrets)


def _with_source(
    found: _Found, options: Options, is_large: bool, identity: Identity | None, **secrets: Any
) -> HybridModel:
    content = None if identity is None else cache.digest([identity.content, repr(identity.externals)])
    others = CachedSource(content, is_large, found.graph, identity=identity, **secrets)
    return evolve(found.model, options=evolve(options, progress=None), source=others)


def came_encrypted(graph: Graph) -> bool:
    called = (inner for node in graph.walk() for inner in node.subgraphs)
    return any("encrypted" in part.metadata for part in (graph, *called))


def _require_functions(graph: Graph, options: Options) -> None:
    bound = {name for name, call in options.ops if call.function is not None}
    if missing := [name for name in embedded_ops(graph) if name not in bound]:
        raise ModelError(f"a file holds only the names of Python functions, so `ops=` must supply {missing}")


def _identify(source: Any) -> tuple[str | None, bool]:
    """The digest of a source, if it has one, and whether it is large."""
    if isinstance(source, Packed):
        # The header's checksum alone would let a file that was damaged since it was cached pass unnoticed.
        reader = source.file.reader
        whole = (
            reader.file.getvalue()
            if isinstance(reader.file, io.BytesIO)
            else cache.open_file_digest(reader.file)
        )
        return cache.digest([whole, reader.checksum, repr(source.name)]), reader.size >= CHILD_FROM_BYTES
    try:
        if isinstance(source, Path):
            if not source.is_file():  # a pipe can be read only once
                return None, False
            # A small file may be the front of a large one, which it names with this key.
            is_large = source.stat().st_size >= CHILD_FROM_BYTES or b"\n\x08location" in source.read_bytes()
            return cache.file_digest(source), is_large
        if isinstance(source, Graph):
            parts = archive.pickled(source)
        else:
            parts = [memoryview(source if isinstance(source, bytes) else source.SerializeToString())]
    except Exception:  # unreadable, which the reader will explain, or too large or too odd to serialize
        return None, False
    return cache.digest(parts), sum(map(len, parts)) >= CHILD_FROM_BYTES


def _entry_name(content: str, options: Options, variant: Variant, cipher: Cipher | None) -> str:
    parts = [content, repr(options.of_plan()), repr(variant), cache.code_digest()]
    if cipher is not None:  # or else the name would confirm a guess at the content
        parts.append(cipher.key.hex())
    if options.executor == NATIVE:
        from executors.native.target import fingerprint

        parts.append(fingerprint())
    return f"{cache.digest(parts)}.plan"


def _stored_graph(stored: Archive, name: str | None) -> Graph:
    try:
        graph: Graph = stored.load("graph")
    except Damaged:
        if name is not None:
            cache.discard(name)
        raise ModelError("the cached copy of the model is damaged: load the model again") from None
    return graph


def _is_current(source: Any, externals: Mapping[str, str]) -> bool:
    if isinstance(source, Identity):
        return externals == source.externals
    return all(cache.file_digest(source.parent / name) == known for name, known in externals.items())


def _stored_or_read(found: _Found, path: Path, content: str | None, limits: Limits) -> Graph:
    try:
        return found.graph()
    except ModelError:
        with suppress(ModelError, OSError):
            graph = graph_of(path, limits)
            if cache.file_digest(path) == content and _is_current(path, found.externals or {}):
                return graph
        raise


def _look_up(name: str | None, cipher: Cipher | None, source: Any = None) -> _Found | None:
    if name is None or (file := cache.open_entry(name)) is None:
        return None
    with file, suppress(Damaged, OSError):
        stored = Archive(file, cipher)
        externals = stored.load("externals")
        if 0 < stored.size("graph") <= CHECKED_GRAPH_BYTES:
            stored.check("graph")
        if _is_current(source, externals):
            return _Found(stored.load("model"), externals, partial(_stored_graph, stored, name))
    return None


def _build(
    job: Job, name: str | None, is_large: bool, is_unchanged: Callable[[], bool] = lambda: True
) -> _Found:
    """A file that changed while it was being built gives a model that no key describes."""
    if is_large:
        with (
            suppress(Damaged, OSError),
            cache.draft(or_elsewhere=True) as path,
            cache.open_private(path) as file,
        ):
            job.run_in_child(path)
            stored = Archive(file, job.cipher)
            externals = stored.load("externals") if is_unchanged() else None
            if name is not None and externals is not None:
                cache.publish(path, name)
            return _Found(stored.load("model"), externals, partial(_stored_graph, stored, name))
    built = job.run()
    externals = built.externals if is_unchanged() else None
    if name is not None and externals is not None:
        with suppress(OSError, RecursionError, pickle.PicklingError), cache.draft() as path:
            built.write(path, job.cipher)
            cache.publish(path, name)
    return _Found(built.model, externals, lambda: built.graph)
