"""The registry's entries, one file for each family of operators. Importing a file declares its entries."""

from importlib import import_module
from pkgutil import iter_modules

for _module in iter_modules(__path__):
    import_module(f"{__name__}.{_module.name}")
