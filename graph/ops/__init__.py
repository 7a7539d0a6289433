"""The composite operators, by family. Importing a module registers what it defines."""

import pkgutil
from importlib import import_module

for _module in pkgutil.iter_modules(__path__):
    import_module(f"{__name__}.{_module.name}")
import_module(f"{__name__}.function_bodies").define_the_rest()
