"""Writes a kernel of the user's own process to a file, from which a worker and a repro can load it."""

from __future__ import annotations

import contextlib
import importlib.machinery
import importlib.util
import linecache
import os
import pickle
import sys
import types
from pathlib import Path
from typing import Any

import cloudpickle
import torch
from torch.utils._pytree import tree_map_only

from ..._errors import UsageError, first_line

_THIS = sys.modules[__name__]


def write_kernel(path: Path, kernel: Any, reference: Any, inputs: Any) -> None:
    """Raises UsageError if it cannot be pickled."""
    hollow = tree_map_only(torch.Tensor, lambda tensor: tensor.new_empty(0), inputs)
    names = {getattr(getattr(each, "__self__", each), "__module__", None) for each in (kernel, reference)}
    modules = [module for name in names if (module := sys.modules.get(name or "")) and not _is_found(module)]
    with contextlib.ExitStack() as stack, path.open("wb") as stream:
        for module in (*modules, _THIS):  # the worker has no opvet
            if module.__name__ not in cloudpickle.list_registry_pickle_by_value():
                cloudpickle.register_pickle_by_value(module)
                stack.callback(cloudpickle.unregister_pickle_by_value, module)
        try:
            pickle.dump([os.path.abspath(folder) for folder in sys.path], stream)
            _Pickler(stream).dump({"kernel": kernel, "reference": reference, "inputs": hollow})
        except Exception as error:
            raise UsageError(
                f"The kernel cannot be sent to the process that runs it: {first_line(error).rstrip('.')}. "
                "Define it in a module that can be imported, or pass the path of a kernel's file."
            ) from error


def _is_found(module: types.ModuleType) -> bool:
    """Whether another process with this one's path would import the same module."""
    spec, folders = None, sys.path
    for part in module.__name__.split("."):
        spec = importlib.machinery.PathFinder.find_spec(part, folders)
        folders = list((spec and spec.submodule_search_locations) or ())
    return not hasattr(module, "__file__") or bool(spec and spec.origin == module.__file__)


class _Pickler(cloudpickle.Pickler):
    """Also takes Triton's functions, PyTorch's custom operators, and extensions that were built just now."""

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind.__module__.startswith("triton.") and kind.__name__ in ("JITFunction", "InterpretedFunction"):
            file = value.fn.__code__.co_filename
            return _triton_function, (value.fn, file, linecache.getlines(file))
        if kind.__module__.startswith("triton.") and kind.__name__ == "Autotuner":
            state = {key: each for key, each in vars(value).items() if key != "do_bench"}
            return object.__new__, (kind,), state
        if isinstance(value, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
            return _operator, (str(value),)
        if isinstance(value, torch._library.custom_ops.CustomOpDef):
            fields = ("_qualname", "_schema", "_init_fn", "_abstract_fn", "_backward_fn", "_setup_context_fn")
            return _custom_operator, tuple(getattr(value, field) for field in fields)
        if isinstance(value, types.BuiltinFunctionType) and _is_loose_extension(value.__self__):
            return getattr, (value.__self__, value.__name__)
        if _is_loose_extension(value):
            return _extension, (value.__name__, value.__file__)
        return super().reducer_override(value)


def _is_loose_extension(value: Any) -> bool:
    loader = getattr(value, "__loader__", None) if isinstance(value, types.ModuleType) else None
    return isinstance(loader, importlib.machinery.ExtensionFileLoader) and not _is_found(value)


def _triton_function(function: Any, file: str, lines: list[str]) -> Any:
    import triton

    if not os.path.exists(file):  # a notebook's cell
        linecache.cache[file] = (0, None, lines, file)
    return triton.jit(function)


def _operator(name: str) -> Any:
    found = torch.ops
    for part in name.split("."):
        found = getattr(found, part)
    return found


def _custom_operator(name: str, schema: str, function: Any, fake: Any, backward: Any, setup: Any) -> Any:
    arguments = torch._C.parse_schema(f"{name}{schema}").arguments
    written = [each.name for each in arguments if each.alias_info and each.alias_info.is_write]
    operator = torch.library.custom_op(name, function, mutates_args=written, schema=schema)
    if fake:
        operator.register_fake(fake)
    if backward:
        operator.register_autograd(backward, setup_context=setup)
    return operator


def _extension(name: str, file: str) -> Any:
    spec = importlib.util.spec_from_file_location(name, file)
    assert spec
    return importlib.util.module_from_spec(spec)
