"""The reference without roundings of its own: the caller decides how each result is held."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from ..._errors import InvalidProgram, NoReference
from ..._program import Arg, Node, Program, Ref
from ..._program.operators import Tag
from ..contract import Hold
from ..precision import Grid, is_half
from . import registry
from .arrays import dtype_name, from_numpy, to_numpy, torch_dtype
from .interpreter import may_change
from .kernels import each_tensor
from .reference import Reference
from .schema import signature, written


def simulate(program: Program, types: Mapping[str, str], hold: Hold) -> dict[str, np.ndarray]:
    """See `Dialect.simulate`."""
    results = _Simulation(program, types, hold).run()
    return {name: to_numpy(results[name]) for name in program.outputs}


def _is_float_type(arg: Any) -> bool:
    return isinstance(arg, torch.dtype) and arg.is_floating_point


class _Simulation(Reference):
    """Every real tensor has one wide dtype, so that the reference itself rounds to nothing less."""

    def __init__(self, program: Program, types: Mapping[str, str], hold: Hold) -> None:
        super().__init__(program)
        self._types, self._hold = types, hold
        narrow = any(dtype.startswith(("float", "bfloat")) and is_half(dtype) for dtype in types.values())
        self._wide = torch.float32 if narrow and "float64" not in types.values() else torch.float64

    def _load_inputs(self) -> None:
        """Weights are widened for each call that reads them, unless they may be written to."""
        super()._load_inputs()
        for name in may_change(self.program) & self.inputs.keys():
            self.values[name] = self._widen(self.values[name])

    def step(self, node: Node, args: dict[str, Any]) -> list[Any]:
        if (product := self.large_product(node, args)) and node.outputs[0] in self._types:
            return [self._held(node, node.outputs[0], product.computed(self._wide))]
        wide = {
            key: self._wide if _is_float_type(arg) else each_tensor(self._widen, arg)
            for key, arg in args.items()
        }
        if "quant_min" in args and args.keys() & {"scale", "scales"} and len(node.outputs) == 1:
            return [self._quantiser(node, wide).to(self._wide)]
        own, results = registry.operator(node), None
        if not (own.dtype_bound or ("dtype" in args and signature(node).views and Tag.CAST not in own.tags)):
            with suppress(RuntimeError, InvalidProgram, NoReference):
                results = super().step(node, wide)
        if results is None:  # it reads bits, or takes only its own types
            results = super().step(node, {key: self._declared(node.args[key], x) for key, x in args.items()})
        for place, name in enumerate(node.outputs[: len(results)]):
            if name in self._types and isinstance(results[place], torch.Tensor):
                results[place] = self._held(node, name, results[place])
        return results

    def _declared(self, arg: Arg, value: Any) -> Any:
        if isinstance(arg, tuple):
            return [self._declared(*pair) for pair in zip(arg, value, strict=True)]
        return value.to(torch_dtype(self._types[arg.name])) if isinstance(arg, Ref) else value

    def _widen(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(self._wide) if tensor.is_floating_point() else tensor

    def _held(self, node: Node, name: str, result: torch.Tensor) -> torch.Tensor:
        dtype = self._types[name]
        result = result if written(node) else self._widen(result)
        held = self._hold(name, np.array(to_numpy(result)), dtype)
        if not result.is_floating_point():
            return result
        if written(node):
            return result.copy_(from_numpy(held))
        converts = Tag.CAST in registry.operator(node).tags and self._types.get(node.reads[0]) != dtype
        if (signature(node).views or signature(node).reshapes) and not converts:
            return result
        return torch.empty_like(result, dtype=self._wide).copy_(from_numpy(held))

    def _quantiser(self, node: Node, args: dict[str, Any]) -> torch.Tensor:
        """`fake_quantize_*`, and the `quantize_*` and `dequantize_*` of an exported model."""
        x: torch.Tensor = args["self" if "self" in args else "input"].double()
        shape = (-1, *[1] * (x.ndim - 1 - args["axis"] % x.ndim)) if "axis" in args else ()
        scale, zero = (
            torch.as_tensor(0 if given is None else given, dtype=torch.float64).reshape(shape)
            for given in (args.get(key, args.get(f"{key}s")) for key in ("scale", "zero_point"))
        )
        name = node.op.rpartition(".")[2]
        if name.startswith("de"):
            return (x - zero) * scale
        ends = ((args[key] - zero).numpy() for key in ("quant_min", "quant_max"))
        grid = Grid(dtype_name(args.get("dtype", torch.int8)), scale.numpy(), zero.numpy(), *ends)
        steps = from_numpy(self._hold(node.outputs[0], (x / scale).numpy(), grid))
        return steps * scale if name.startswith("fake") else steps + zero
