"""Opens a user's kernel, and calls it with its arguments by name.

A finding's folder has a copy of this file, so it uses PyTorch and nothing else.
"""

from __future__ import annotations

import inspect
import keyword
import os
import pickle
import random
import re
import sys
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

PICKLED = ".pickle"  # the suffix of a kernel that was given as an object, and not as a file


def _seeded(function: Callable[..., Any], *args: Any) -> Any:
    """What a file draws at random is then the same in every process."""
    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(0)
    return function(*args)


def _names_in(path: str) -> dict[str, Any]:
    """Run a file as a module, which may import its neighbours."""
    if path.endswith(PICKLED):
        with open(path, "rb") as stream:
            sys.path += [folder for folder in pickle.load(stream) if folder not in sys.path]
            return dict(pickle.load(stream))
    module = types.ModuleType(f"opvet_kernel_{len(sys.modules)}")
    module.__file__, sys.modules[module.__name__] = path, module
    if os.path.dirname(path) not in sys.path:
        sys.path.append(os.path.dirname(path))
    arguments, sys.argv = sys.argv, [path]
    try:
        with open(path, "rb") as stream:
            _seeded(exec, compile(stream.read(), path, "exec", dont_inherit=True), vars(module))
    finally:
        sys.argv = arguments
    return vars(module)


def _required(names: Mapping[str, Any], path: str, *wanted: str) -> list[Any]:
    if missing := [name for name in wanted if names.get(name) is None]:
        raise NotImplementedError(f"{os.path.basename(path)} does not define {' or '.join(missing)}")
    return [names[name] for name in wanted]


def _callable(function: Any, name: str) -> Any:
    if isinstance(function, type) and issubclass(function, torch.autograd.Function):
        return function.apply
    if function is not None and not callable(function):
        raise NotImplementedError(f"{name} is a {type(function).__name__}, which cannot be called")
    return function


def _parameter_names(functions: Sequence[Any], count: int) -> list[str]:
    for function in functions:
        try:
            plain = function.forward if isinstance(function, torch.nn.Module) else function
            parameters = inspect.signature(getattr(plain, "_init_fn", plain)).parameters.values()
        except (TypeError, ValueError):  # a function of an extension
            continue
        if len(names := [each.name for each in parameters if each.kind < each.VAR_POSITIONAL]) >= count:
            return names[:count]
    return [f"arg{place}" for place in range(count)]


def _mapped(value: Any, name: str, change: Callable[[str, Any], Any]) -> Any:
    """Apply `change` to each tensor, number, text and list of whole numbers in an argument."""
    listed = isinstance(value, (list, tuple))
    if listed and value and all(type(item) is int for item in value):
        return type(value)(change(name, tuple(value)))
    if listed:
        items = [_mapped(item, f"{name}_{place}", change) for place, item in enumerate(value)]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if isinstance(value, dict):
        return {key: _mapped(item, f"{name}_{key}", change) for key, item in value.items()}
    return change(name, value) if torch.is_tensor(value) or type(value) in (bool, int, float, str) else value


def _results(result: Any) -> Iterator[torch.Tensor]:
    if isinstance(result, (torch.Tensor, bool, int)):
        yield torch.as_tensor(result)
    elif isinstance(result, (Mapping, list, tuple)):
        for part in result.values() if isinstance(result, Mapping) else result:
            yield from _results(part)
    elif result is not None:
        raise TypeError(f"it returns a {type(result).__name__}, and only tensors can be judged")


class UserKernel:
    """A kernel, its reference, and an example of their arguments. Each argument that can vary has a name."""

    def __init__(self, kernel: Any, reference: Any, inputs: Any, accepts: Any, named_by: Any = None) -> None:
        self.kernel, self.reference = _callable(kernel, "kernel"), _callable(reference, "reference")
        self.accepts = _callable(accepts, "accepts")
        self._keywords = isinstance(inputs, Mapping)
        if not self._keywords:
            inputs = inputs if isinstance(inputs, (list, tuple)) else [inputs]
            inputs = dict(zip(_parameter_names([named_by, self.reference], len(inputs)), inputs))
        self._inputs = inputs
        self.example: dict[str, Any] = {}
        self._arguments(self._add)
        self._names = list(self.example)
        is_module = isinstance(self.reference, torch.nn.Module)
        # The reference's weights: for each name here, that in the module.
        self.weights = {}
        for path, weight in self.reference.named_parameters() if is_module else ():
            self._add(path, weight)
            self.weights[list(self.example)[-1]] = path

    @staticmethod
    def open(path: str, source: str = "", with_kernel: bool = True) -> UserKernel:
        """From a file that defines `kernel`, or `ModelNew` for the problem in `source`."""
        names = _names_in(path) if with_kernel or not source else {}
        if not source:
            kernel, reference, inputs = _required(names, path, "kernel", "reference", "inputs")
            return UserKernel(kernel, reference, inputs, names.get("accepts"), kernel)
        problem = names if source == path and names else _names_in(source)
        model, get_inputs = _required(problem, source, "Model", "get_inputs")
        settings = _seeded(problem.get("get_init_inputs", list))
        kernel = _seeded(*_required(names, path, "ModelNew"), *settings) if with_kernel else None
        accepts = names.get("accepts", problem.get("accepts"))
        return UserKernel(kernel, _seeded(model, *settings), _seeded(get_inputs), accepts)

    def call(self, function: Any, values: Mapping[str, Any], paths: Mapping[str, str]) -> list[torch.Tensor]:
        """The tensors that a function returns. `paths` says which of the values are a module's weights."""
        args, kwargs = self.arguments(values)
        if not isinstance(function, torch.nn.Module):
            return list(_results(function(*args, **kwargs)))
        state = {path: buffer.clone() for path, buffer in function.named_buffers()}  # a call leaves no trace
        state.update({path: values[name] for name, path in paths.items() if name in values})
        return list(_results(torch.func.functional_call(function, state, args, kwargs)))

    def arguments(self, values: Mapping[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The example's positional and keyword arguments, with these values in them."""
        names = iter(self._names)
        return self._arguments(lambda *_: values[next(names)])

    def kernel_weights(self) -> dict[str, str]:
        """Where the kernel has the reference's weights. Empty unless it has them all, and nothing else."""
        if not (self.weights and isinstance(self.kernel, torch.nn.Module)):
            return {}
        own, wanted = dict(self.kernel.named_parameters()), dict(self.reference.named_parameters())
        if len(own) != len(wanted):
            return {}
        if all(path in own and own[path].shape == wanted[path].shape for path in wanted):
            for path, weight in wanted.items():
                own[path].data.copy_(weight.data)
            paths = self.weights
        elif all(torch.equal(*(each.cpu() for each in pair)) for pair in zip(own.values(), wanted.values())):
            paths = dict(zip(self.weights, own))
        else:
            return {}
        # What it has computed from its weights beforehand would not follow them.
        return paths if _other_tensors(self.kernel) <= _other_tensors(self.reference) else {}

    def on(self, device: str) -> Callable[..., list[torch.Tensor]]:
        """The kernel on a device, as a function of the named arguments."""
        paths = self.kernel_weights()
        if isinstance(self.kernel, torch.nn.Module):
            self.kernel.to(device)
        return lambda **values: self.call(self.kernel, values, paths)

    def _arguments(self, change: Callable[[str, Any], Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        found = {name: _mapped(value, str(name), change) for name, value in self._inputs.items()}
        return ((), found) if self._keywords else (tuple(found.values()), {})

    def _add(self, name: str, value: Any) -> Any:
        name = re.sub(r"^(?=\d|$)|\W", "_", name, flags=re.ASCII)
        while name in self.example or keyword.iskeyword(name):
            name += "_"
        self.example[name] = value
        return value


def _other_tensors(module: torch.nn.Module) -> int:
    attributes = (value for each in module.modules() for value in vars(each).values())
    return len(list(module.buffers())) + sum(map(torch.is_tensor, attributes))


def open_kernel(path: str, source: str, device: str) -> UserKernel:
    """As `UserKernel.open`, in the process that runs the kernel."""
    if device == "cpu":
        os.environ.setdefault("TRITON_INTERPRET", "1")
    return UserKernel.open(path, source)
