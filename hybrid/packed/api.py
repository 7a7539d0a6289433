"""`hybrid.save`, which sorts out what it is given."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from attrs import evolve

from graph.errors import OptionError
from hybrid.executor import HybridModelExecutor
from hybrid.model import HybridModel
from hybrid.options import DEFINITIONS, LIMITS, Options
from hybrid.packed.keys import Key
from hybrid.packed.sources import read_model
from hybrid.store import came_encrypted

if TYPE_CHECKING:
    from hybrid.packed.saving import Entry, Saved
    from hybrid.packed.weights import Encode

DEFAULT_NAME = "main"
# What may be given for a model that is already built.
_OF_STORAGE = frozenset(("enable_compress_weight", "compress_weight_conf"))


def _entry(source: Any, given: Mapping[str, Any]) -> Entry:
    from hybrid.packed.saving import Entry

    model = source.model if isinstance(source, HybridModelExecutor) else source
    if not isinstance(model, HybridModel):
        graph, options = read_model(source, **given)
        return Entry(graph, options)
    parsed = Options.parse(given)
    if extra := given.keys() - _OF_STORAGE:
        raise OptionError(f"{', '.join(sorted(extra))} must be given when the model is built")
    options = evolve(model.options, **{name: getattr(parsed, name) for name in _OF_STORAGE if given})
    if isinstance(source, HybridModelExecutor):
        options = evolve(options, device=source._embedding.device(options).option)
    return Entry(model.source.graph(), options, model.plan)


def save(
    source: Any,
    path: str | os.PathLike[str],
    *,
    key: Key | None = None,
    decrypt: bool = False,
    metadata: Mapping[str, Any] | None = None,
    fusion_size: int | None = None,
    keep_opr_priority: bool = False,
    encode: Encode | None = None,
    **options: Any,
) -> Saved:
    """Writes a `.hybrid` file, in one step. It compiles nothing.

    `source` is a network, a built model, anything that `load` takes, or a dict of those by name.
    `options` are build options, which the file keeps. `key` encrypts the file that is written. A model
    that came encrypted is written without a key only with `decrypt`.
    """
    from hybrid.packed.saving import write  # a process that only loads does without it

    for name in options.keys() & DEFINITIONS.keys() - {*_OF_STORAGE, *LIMITS}:
        if DEFINITIONS[name].write is None:
            raise OptionError(f"a file does not keep the option {name}: give it to load")
    sources = source if isinstance(source, Mapping) else {DEFAULT_NAME: source}
    entries = {name: _entry(item, options) for name, item in sources.items()}
    if key is None and not decrypt and any(came_encrypted(entry.graph) for entry in entries.values()):
        raise OptionError("the model came encrypted: give a key for the new file, or ask to decrypt it")
    return write(entries, path, key, metadata, fusion_size, keep_opr_priority, encode)
