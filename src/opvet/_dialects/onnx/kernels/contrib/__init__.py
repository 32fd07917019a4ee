"""ONNX Runtime's own operators, most of them in the domain com.microsoft, written from its specifications."""

from importlib import import_module
from pkgutil import iter_modules

for _module in iter_modules(__path__):
    import_module(f"{__name__}.{_module.name}")
