"""A network pickles as its graph and options. Machine code stays behind, in the compile cache.

The receiver maps the sender's cache entry if it has that too, so that both share the pages of the weights,
and otherwise builds the graph. The graph of an encrypted file travels sealed, with the function that
fetches its key.
"""

from __future__ import annotations

import pickle
from collections.abc import Callable
from typing import Any, TypeVar

from attrs import evolve

from graph.errors import ModelError
from hybrid.model import HybridModel
from hybrid.options import Options
from hybrid.packed.cipher import Cipher, Forged, derive
from hybrid.packed.container import CACHE_KEY
from hybrid.packed.keys import fetch
from hybrid.store import CachedSource, came_encrypted, restore

T = TypeVar("T")

_LABEL = b"pickled network"
_REFUSAL = "a network from an encrypted file pickles only if its `key=` is a function that can be imported"


def reduced(kind: Callable[[HybridModel], T], model: HybridModel, options: Options) -> tuple[Any, ...]:
    source, graph = model.source, model.source.graph()
    # Left to the caller's pickler, which may be one that can send a closure.
    functions = {name: call.function for name, call in options.ops}
    contents = graph, options, source.identity if isinstance(source, CachedSource) else None
    if not came_encrypted(graph):
        return _plain, (kind, functions, contents)
    if not isinstance(source, CachedSource) or source.cipher is None or source.unlock is None:
        raise pickle.PicklingError(_REFUSAL)
    key, salt = source.unlock
    sealed = b"".join(source.cipher.seal([memoryview(pickle.dumps(contents, protocol=5))], _LABEL))
    return _sealed, (kind, functions, _by_name(key), salt, sealed)


def _by_name(function: Callable[[], bytes]) -> bytes:
    """Pickled here, since the caller's pickler might copy the function with the key that it can see."""
    try:
        data = pickle.dumps(function)
    except Exception:
        raise pickle.PicklingError(_REFUSAL) from None
    key = fetch(function)
    if key in data or key.hex().encode() in data.lower():
        raise pickle.PicklingError(f"{_REFUSAL}, and that does not hold the key itself")
    return data


def _plain(kind: Callable[[HybridModel], T], functions: dict[str, Any], contents: Any, **secrets: Any) -> T:
    graph, options, identity = contents
    ops = tuple((name, evolve(call, function=functions[name])) for name, call in options.ops)
    return kind(restore(graph, evolve(options, ops=ops), identity, **secrets))


def _sealed(
    kind: Callable[[HybridModel], T], functions: dict[str, Any], named: bytes, salt: bytes, sealed: bytes
) -> T:
    key = pickle.loads(named)
    cipher = Cipher(derive(fetch(key), salt, CACHE_KEY))
    try:
        contents = pickle.loads(cipher.open(memoryview(sealed), _LABEL))
    except Forged:
        raise ModelError("cannot decrypt the pickled network: the key is wrong, or it was altered") from None
    return _plain(kind, functions, contents, cipher=cipher, unlock=(key, salt))
