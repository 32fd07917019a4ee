"""Hooks for the kernels that are no ATen calls: compiled regions, custom operators and Triton's."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any

import torch

from . import tap
from .capture import place_in_program
from .graphs import Region
from .patches import Patches

OnRegion = Callable[[Region, Callable[[Any], Any], Sequence[Any]], Any]
"""Gets a region, its compiled code and its inputs. It runs the code, and returns the results."""
OnUnseen = Callable[[str, str], None]
"""Is told what has run without being checked, and why."""


def hook(patches: Patches, meanings: Collection[str], on_region: OnRegion, on_unseen: OnUnseen) -> None:
    """Install the hooks, until `patches` is closed."""
    patches.once_imported(
        "torch._inductor.compile_fx", partial(_hook_inductor, patches, on_region, on_unseen)
    )
    _hook_operators(patches, meanings, on_unseen)

    def launch(run: Any, kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not (kwargs.get("warmup") or tap.is_inside_call() or tap.is_compiling()):
            on_unseen(
                f"the Triton kernel {kernel.fn.__name__}", "`opvet kernel` checks it against a reference"
            )
        return run(kernel, *args, **kwargs)

    def hook_triton(name: str, module: Any) -> None:
        patches.wrap(getattr(module, name, None), "run", launch)

    for module, name in (("jit", "JITFunction"), ("interpreter", "InterpretedFunction")):
        patches.once_imported(f"triton.runtime.{module}", partial(hook_triton, name))


def _hook_inductor(patches: Patches, on_region: OnRegion, on_unseen: OnUnseen, compiler: Any) -> None:
    def compile_graph(backward: bool, original: Any, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        region = None
        with contextlib.suppress(Exception):  # it is then counted as unseen
            number = torch._guards.CompileContext.current_compile_id()  # as in PyTorch's own logs
            name = f"compiled region {number} at {place_in_program()}"
            region = Region(module, backward, names.setdefault(number, name))
        code = original(module, *args, **kwargs)
        if region and isinstance(code, compiled):
            code._opvet_region = _Unpickled([region])
        return code

    def call(original: Any, code: Any, inputs: Sequence[Any]) -> Any:
        for region in getattr(code, "_opvet_region", ()):
            return on_region(region, partial(original, code), inputs)
        why = "it was compiled before watching began, or with freezing"
        on_unseen("a compiled region whose graph is not known", why)
        return original(code, inputs)

    names: dict[object, str] = {}  # a backward graph is compiled later, and elsewhere
    compiled = sys.modules["torch._inductor.output_code"].CompiledFxGraph
    # A hit in these caches builds no graph. Inductor's own cache, which saves the most, stays on.
    for cache in ("enable_autograd_cache", "enable_remote_autograd_cache"):
        patches.set(sys.modules["torch._functorch.config"], cache, False)
    patches.wrap(compiler, "compile_fx_forward", partial(compile_graph, False))
    patches.wrap(compiler, "compile_fx_backward", partial(compile_graph, True))
    patches.wrap(compiled, "__call__", call)


class _Unpickled(list):  # type: ignore[type-arg]
    """Its items are left behind if the program saves its compiled code."""

    def __reduce_ex__(self, _: Any) -> Any:
        return list, ()


def _hook_operators(patches: Patches, meanings: Collection[str], on_unseen: OnUnseen) -> None:
    """PyTorch makes a packet for an operator when Python first names it, whoever defined it."""
    libraries: dict[str, Any] = {}

    def unseen(label: str) -> None:
        on_unseen(label, "it is a custom operator: give its meaning with --operators")

    def meet(packet: Any) -> None:
        name = packet._qualified_op_name
        if tap.is_custom(name):
            with contextlib.suppress(Exception):  # as for one that only TorchScript knows
                if name in libraries:  # it has been defined anew
                    libraries.pop(name)._destroy()
                known = name.replace("::", ".") in meanings
                libraries[name] = tap.register_custom(packet, None if known else unseen)

    def create(original: Any, packet: Any, /, *args: Any, **kwargs: Any) -> None:
        original(packet, *args, **kwargs)
        meet(packet)

    patches.callback(lambda: [library._destroy() for library in libraries.values()])
    patches.wrap(torch._ops.OpOverloadPacket, "__init__", create)
    for namespace in list(vars(torch.ops).values()):
        for packet in (
            list(vars(namespace).values()) if isinstance(namespace, torch._ops._OpNamespace) else ()
        ):
            if isinstance(packet, torch._ops.OpOverloadPacket):
                meet(packet)
