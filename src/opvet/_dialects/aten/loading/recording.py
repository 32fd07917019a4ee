"""Records a PyTorch model as a Program whose nodes are named after its modules."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

from ...._backends.worker import user_model
from ...._errors import UsageError
from ...._program import GRADIENT
from ...loading import Recorded
from ..arrays import blocks_of, is_representable, snapshot, storage_of, to_numpy
from ..record import Recording, record
from ..source import encode_input
from . import arguments
from .lines import Frames, code_line, frames_in, live_frames
from .opening import OpenedModel, run_or_refuse


@dataclass(eq=False)
class Effects:
    """What a call has left behind. The recording itself leaves the model's tensors as they were."""

    results: Sequence[torch.Tensor] = ()
    buffers: Mapping[str, torch.Tensor] = field(default_factory=dict)  # that it replaced, by name
    writes: Sequence[tuple[torch.Tensor, np.ndarray]] = ()  # see `Recording.writes`


def record_model(opened: OpenedModel) -> Recorded:
    """Run the model once, and make a node of each call. Raises UsageError."""
    model, call = opened.model, opened.call
    state = user_model.state_of(model)
    names = [*arguments.named_tensors(model, call), *state.items()]
    rebound: list[str] = []  # the buffers that the call replaces by other tensors
    count = 0  # of the tensors that come before those
    effects = Effects()
    with _module_paths(model) as (run, scope, frames):

        def flat(*args: Any, **kwargs: Any) -> list[torch.Tensor]:
            nonlocal count
            results = list(user_model.tensors_of(run(*args, **kwargs)))
            if opened.differentiated:
                results += user_model.gradients_of(results, model, call)
            now, count = user_model.state_of(model), len(results)
            rebound[:] = [name for name, tensor in now.items() if tensor is not state.get(name)]
            effects.results, effects.buffers = results, {name: now[name] for name in rebound}
            return _distinct([*results, *(now[name] for name in rebound)])

        def line() -> str:
            return code_line(scope(), frames(), opened.path)

        def attempt() -> Recording:
            with _gradients_kept([*state.values(), *call.tensors()]), buffers_kept(model):
                return record(flat, call.args, call.kwargs, names=names, scope=scope, private=True, line=line)

        recording: Recording = run_or_refuse(opened, attempt)
    if not recording.program.outputs and not recording.program.nodes:
        raise UsageError(
            f"{opened.label} calls no PyTorch operator and returns no tensor. Return what it computes."
        )
    left_out, original = recording.left_out, _original(opened, recording, count, rebound)
    notes = [*opened.notes, *(f"Not checked, {each.count} call(s): {each.reason}." for each in left_out)]
    origins: dict[str, Any] = {"stand_ins": recording.stand_ins, "lines": recording.lines}
    effects.writes = recording.writes
    origins |= {"effects": effects, "opened": opened}
    if any(call.random for call in left_out):
        notes.append(
            "The model draws random numbers, so it was judged as recorded, with one fixed draw. "
            "Is it in training mode?"
        )
        return Recorded(
            recording.program, None, notes, left_out, original, changed=recording.changed, **origins
        )
    if opened.path is None:
        notes.append("A live model cannot cross to the backend's process, so the whole was run as recorded.")
    return Recorded(recording.program, original, notes, left_out, changed=recording.changed, **origins)


def _distinct(results: list[torch.Tensor]) -> list[torch.Tensor]:
    """A tensor that is returned twice becomes two outputs, since a backend may get either wrong."""
    firsts = {id(result): place for place, result in reversed(list(enumerate(results)))}
    return [
        torch.ops.aten.alias(result) if firsts[id(result)] < place and is_representable(result) else result
        for place, result in enumerate(results)
    ]


def _original(
    opened: OpenedModel, recording: Recording, count: int, rebound: list[str]
) -> dict[str, Any] | None:
    """The `worker.cases.AtenCase` that runs the user's own file. None if only the Program can be run.

    The file gives `count` tensors, and replaces the buffers `rebound`.
    """
    call, program, state = opened.call, recording.program, user_model.state_of(opened.model)
    flat = all(isinstance(value, torch.Tensor) for value in (*call.args, *call.kwargs.values()))
    dense = all(map(is_representable, [*call.tensors(), *state.values()]))
    if opened.path is None or not (opened.form is not None or flat) or not dense:
        return None
    backward = any(node.op == GRADIENT for node in program.nodes)
    places = dict(zip(program.outputs, recording.places, strict=True))
    watched = {recording.names[t._cdata]: key for key, t in state.items() if t._cdata in recording.names}
    written = [name for name in watched if name in recording.changed]
    effects = {name: place for name, place in places.items() if place >= count}
    effects |= {name: place for place, name in enumerate(written, count + len(rebound))}
    inputs: list[dict[str, Any]] = []
    tensors = call.tensors()
    blocks = blocks_of(tensors, {storage_of(tensor) for tensor, _ in recording.writes})
    for place, tensor in enumerate(tensors, -len(tensors)):
        name = recording.names.get(tensor._cdata)
        if name is None or any(name == entry["name"] for entry in inputs):  # it is unused, or given twice
            name = f"input {place + len(tensors)}"
        elif name in recording.changed:
            effects[name] = place
        free = name in recording.changed or name not in program.inputs
        gradient = backward and tensor.requires_grad
        own = snapshot(tensor)
        own = replace(own, layout=replace(own.layout, block=blocks[place]))
        inputs.append(encode_input(name, own, requires_grad=gradient, written=free))
    if not (places or effects):
        return None
    return {
        "file": str(opened.path),
        "state": {name: to_numpy(tensor) for name, tensor in state.items()},
        "keywords": list(call.kwargs) if opened.form is None else None,
        "form": opened.form,
        "numbers": call.numbers(),
        "inputs": inputs,
        "results": [place for place in recording.places if place < count],
        "effects": effects,
        "watched": watched,
        "changed": [*rebound, *(watched[name] for name in written)],
        "differentiate": opened.differentiated,
        "backward": backward,
        "ops": program.ops,
    }


@contextlib.contextmanager
def _gradients_kept(tensors: list[torch.Tensor]) -> Iterator[None]:
    """Start without accumulated gradients, as the worker does, and leave the user's as they were."""
    before = [(tensor, tensor.grad) for tensor in tensors if tensor.is_leaf and tensor.requires_grad]
    try:
        for tensor, _ in before:
            tensor.grad = None
        yield
    finally:
        for tensor, gradient in before:
            tensor.grad = gradient


@contextlib.contextmanager
def buffers_kept(model: Any) -> Iterator[None]:
    """Give the model back the buffers that a call replaces. The recorder restores those that it writes to."""
    modules = model.modules() if isinstance(model, torch.nn.Module) else ()
    before = [(module._buffers, dict(module._buffers.items())) for module in modules]
    try:
        yield
    finally:
        for buffers, own in before:
            for name, tensor in own.items():
                buffers[name] = tensor


@contextlib.contextmanager
def _module_paths(model: Any) -> Iterator[tuple[Callable[..., Any], Callable[[], str], Callable[[], Frames]]]:
    """Gives a function that runs the model, and two that give the running module's name and its frames."""
    stack = [""]
    if isinstance(model, torch.fx.GraphModule) and any(
        "nn_module_stack" in node.meta for node in model.graph.nodes
    ):
        exported = _Exported(model, stack)
        yield exported.call, lambda: stack[-1], lambda: frames_in(exported.stack_trace)
        return
    paths = (
        {module: path for path, module in model.named_modules()} if isinstance(model, torch.nn.Module) else {}
    )
    thread = threading.get_ident()

    def enter(module: torch.nn.Module, _: Any) -> None:
        if threading.get_ident() == thread:
            stack.append(paths.get(module, stack[-1] or type(module).__name__))

    def leave(*_: Any) -> None:
        if threading.get_ident() == thread and len(stack) > 1:
            stack.pop()

    hooks = torch.nn.modules.module
    with (
        hooks.register_module_forward_pre_hook(enter),
        hooks.register_module_forward_hook(leave, always_call=True),
    ):
        yield model, lambda: stack[-1], live_frames


class _Exported(torch.fx.Interpreter):
    """Runs an exported graph. It calls no modules, so each node's metadata gives its module path."""

    def __init__(self, module: torch.fx.GraphModule, stack: list[str]) -> None:
        super().__init__(module)
        self.extra_traceback = False
        self._stack = stack
        self.stack_trace = ""  # of the node that is running

    def call(self, *args: Any, **kwargs: Any) -> Any:
        spec = getattr(self.module, "_in_spec", None)
        if spec is None:
            return self.run(*args, *kwargs.values())
        flat = torch.fx._pytree.tree_flatten_spec((args, kwargs), spec)
        return self.graph.process_outputs(self.run(*flat, enable_io_processing=False))

    def run_node(self, node: torch.fx.Node) -> Any:
        modules = list(node.meta.get("nn_module_stack", {}).values())
        self.stack_trace = node.meta.get("stack_trace") or ""
        self._stack[:] = [modules[-1][0] if modules else ""]
        if node.target is torch.ops.higher_order.cond:
            (condition, if_true, if_false, operands), _ = self.fetch_args_kwargs_from_env(node)
            return (if_true if condition else if_false)(*operands)
        return super().run_node(node)
