"""Records a PyTorch model as a Program whose nodes are named after its modules."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ...._backends.worker import user_model
from ...._errors import UsageError
from ...._program import GRADIENT
from ...contract import Model
from ...loading import Recorded
from ..arrays import is_representable, snapshot, to_numpy
from ..record import Recording, record
from ..source import encode_input
from . import arguments
from .lines import Frames, code_line, frames_in, live_frames
from .opening import OpenedModel, run_or_refuse


def record_model(opened: OpenedModel) -> Model:
    """Run the model once, and make a node of each call. Raises UsageError."""
    model, call = opened.model, opened.call
    state = user_model.state_of(model)
    names = [*arguments.named_tensors(model, call), *state.items()]
    with _module_paths(model) as (run, scope, frames):

        def flat(*args: Any, **kwargs: Any) -> list[torch.Tensor]:
            return list(user_model.tensors_of(run(*args, **kwargs)))

        def line() -> str:
            return code_line(scope(), frames(), opened.path)

        def attempt() -> Recording:
            with _gradients_kept([*state.values(), *call.tensors()]):
                return record(flat, call.args, call.kwargs, names=names, scope=scope, private=True, line=line)

        recording: Recording = run_or_refuse(opened, attempt)
    if not recording.program.outputs and not recording.program.nodes:
        raise UsageError(
            f"{opened.label} calls no PyTorch operator and returns no tensor. Return what it computes."
        )
    left_out = recording.left_out
    notes = [*opened.notes, *(f"Not checked, {each.count} call(s): {each.reason}." for each in left_out)]
    origins: dict[str, Any] = {"stand_ins": recording.stand_ins, "lines": recording.lines}
    if any(call.random for call in left_out):
        notes.append(
            "The model draws random numbers, so it was judged as recorded, with one fixed draw. "
            "Is it in training mode?"
        )
        return Recorded(recording.program, None, notes, left_out, _original(opened, recording), **origins)
    if opened.path is None:
        notes.append("A live model cannot cross to the backend's process, so the whole was run as recorded.")
    return Recorded(recording.program, _original(opened, recording), notes, left_out, **origins)


def _original(opened: OpenedModel, recording: Recording) -> dict[str, Any] | None:
    """The `worker.cases.AtenCase` that runs the user's own file. None if only the Program can be run."""
    call, program, state = opened.call, recording.program, user_model.state_of(opened.model)
    flat = all(isinstance(value, torch.Tensor) for value in (*call.args, *call.kwargs.values()))
    dense = all(map(is_representable, [*call.tensors(), *state.values()]))
    if opened.path is None or not (opened.own_call or flat) or not dense or not program.outputs:
        return None
    backward = any(node.op == GRADIENT for node in program.nodes)
    return {
        "file": str(opened.path),
        "state": {name: to_numpy(tensor) for name, tensor in state.items()},
        "keywords": None if opened.own_call else list(call.kwargs),
        "inputs": [
            # Whether the model may write to an input is for the checks of its nodes to say.
            encode_input(
                name, snapshot(tensor), requires_grad=backward and tensor.requires_grad, written=True
            )
            for name, tensor in arguments.named_tensors(opened.model, call)
        ],
        "results": recording.places,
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
