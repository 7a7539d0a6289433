"""Explains the failure that a user's own `graph.py` or `executors.py` would otherwise cause."""

import sys
from importlib.util import find_spec
from os.path import dirname, isfile, join


def _check(name: str, landmark: str) -> None:
    if name in sys.modules:
        found = getattr(sys.modules[name], "__file__", None)
    else:
        found = getattr(find_spec(name), "origin", None)
    if found and not (found.endswith("__init__.py") and isfile(join(dirname(found), landmark))):
        raise ImportError(
            f"{found} hides the package {name!r} that Hybrid installs and needs. "
            "Rename it, or move it into a package of your own."
        )


_check("graph", "tracer.py")
_check("executors", "compiled.py")
