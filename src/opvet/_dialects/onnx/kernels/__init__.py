"""The reference's kernels, one file for each family. Importing a file declares its kernels."""

from importlib import import_module
from pkgutil import iter_modules

from .registry import KERNELS, Call, Doubt, Kernel, Typed

__all__ = ["KERNELS", "Call", "Doubt", "Kernel", "Typed"]

for _module in iter_modules(__path__):
    import_module(f"{__name__}.{_module.name}")
