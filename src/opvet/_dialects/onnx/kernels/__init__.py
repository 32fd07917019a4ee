"""The registry's entries, one file for each family of operators. Importing a file declares its entries."""

from importlib import import_module
from pkgutil import iter_modules

from .registry import KERNELS, Kernel, OnnxCall, OpenResult, Typed, operator, traits

__all__ = ["KERNELS", "Kernel", "OnnxCall", "OpenResult", "Typed", "operator", "traits"]

for _module in iter_modules(__path__):
    import_module(f"{__name__}.{_module.name}")
