"""A PyTorch model, opened and recorded."""

from __future__ import annotations

import contextlib
import copy
import sys
import threading
import traceback
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from .._backends.worker import user_model
from .._backends.worker.user_model import Call
from .._dialects import Model
from .._dialects.aten.arrays import is_representable, snapshot, to_numpy
from .._dialects.aten.record import Recording, record
from .._dialects.aten.source import encode_input
from .._errors import UsageError, first_line
from .._program import GRADIENT
from . import arguments
from .files import Arrays
from .recorded import LeftOut, Recorded


@dataclass(frozen=True, eq=False)
class Opened:
    """A model on the CPU, with what to call it on."""

    model: Any
    call: Call
    path: Path | None
    own_call: bool  # whether `call` has the form of the file's own inputs
    notes: tuple[str, ...]

    @property
    def label(self) -> str:
        return self.path.name if self.path else "The model"


def open_model(source: Any, inputs: Any, dims: Mapping[str, int], seed: int) -> Opened:
    path = source if isinstance(source, Path) else None
    model, own = _open_file(path) if path else (source, None)
    if isinstance(model, torch.nn.Module) and any(
        t.device.type != "cpu" for t in user_model.state_of(model).values()
    ):
        model = (model if path else copy.deepcopy(model)).to("cpu")
    notes: tuple[str, ...] = ()
    if dims and (inputs is not None or not isinstance(model, torch.fx.GraphModule)):
        raise UsageError(
            "--dim sets the extents of inputs that opvet makes, and this model's are given. Leave it out."
        )
    if isinstance(inputs, Arrays):
        call = arguments.from_arrays(model, own, inputs)
    elif inputs is not None:
        call = Call.of(inputs)
    elif own is not None and not dims:
        call = own
    else:
        call, notes = arguments.make(model, own, dims, seed)
    own_call = own is not None and (
        inputs is None or (isinstance(inputs, Arrays) and call.kwargs.keys() == own.kwargs.keys())
    )
    return Opened(model, call.changed(_on_cpu), path, own_call, notes)


def _on_cpu(tensor: torch.Tensor) -> torch.Tensor:
    return (
        tensor if tensor.device.type == "cpu" else tensor.detach().cpu().requires_grad_(tensor.requires_grad)
    )


def _open_file(path: Path) -> tuple[Any, Call | None]:
    try:
        with _quiet():
            model, call = user_model.open_file(str(path))
    except (Exception, SystemExit) as error:
        if path.suffix.lower() == ".pt2":
            raise UsageError(
                f"{path} is truncated, or no exported program that PyTorch {torch.__version__} reads "
                f"({first_line(error, 120)}). Download it again, or write it with torch.export.save."
            ) from error
        raise UsageError(
            f"{path} failed to import{_where(error, path)}. Fix it so that `python {path.name}` runs."
        ) from error
    if not callable(model):
        raise UsageError(
            f"{path} defines no `model`. Set it to an nn.Module or a function, "
            "and `inputs` to a tuple or a dict."
        )
    return model, call


def _where(error: BaseException, path: Path | None) -> str:
    lines = [
        frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)
    ]
    return f"{f' at line {lines[-1]}' if lines else ''}: {type(error).__name__}: {first_line(error)}"


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Keep what a model prints out of opvet's own output."""
    with warnings.catch_warnings(), contextlib.redirect_stdout(sys.stderr), torch.random.fork_rng(devices=[]):
        warnings.simplefilter("ignore")
        yield


def run_or_refuse(opened: Opened, run: Callable[[], Any]) -> Any:
    """Run the model without gradients, as for inference, unless it turns out to need them."""
    gradients = any(tensor.requires_grad for tensor in opened.call.tensors())
    while True:
        try:
            with _quiet(), torch.inference_mode(False), torch.set_grad_enabled(gradients):
                return run()
        except Exception as error:
            if gradients or "grad" not in str(error):
                raise UsageError(
                    f"{opened.label} does not run on the CPU with these inputs{_where(error, opened.path)}. "
                    f"Check their names, shapes and dtypes: {arguments.describe(opened.model, opened.call)}."
                ) from error
            gradients = True


def as_program(opened: Opened) -> Model:
    model, call = opened.model, opened.call
    state = user_model.state_of(model)
    names = [*arguments.named_tensors(model, call), *state.items()]
    with _module_paths(model) as (run, scope):

        def flat(*args: Any, **kwargs: Any) -> list[torch.Tensor]:
            return list(user_model.tensors_of(run(*args, **kwargs)))

        def attempt() -> Recording:
            with _gradients_kept([*state.values(), *call.tensors()]):
                return record(flat, call.args, call.kwargs, names=names, scope=scope, private=True)

        recording: Recording = run_or_refuse(opened, attempt)
    if not recording.program.outputs and not recording.program.nodes:
        raise UsageError(
            f"{opened.label} calls no PyTorch operator and returns no tensor. Return what it computes."
        )
    notes = [*opened.notes]
    notes += [f"Not checked, {count} call(s): {reason}." for reason, count in recording.frozen.items()]
    left_out = [LeftOut(reason, count) for reason, count in recording.frozen.items()]
    if any(call.random for call in left_out):
        notes.append(
            "The model draws random numbers, so it was judged as recorded, with one fixed draw. "
            "Is it in training mode?"
        )
        return Recorded(recording.program, None, notes, left_out, _original(opened, recording))
    if opened.path is None:
        notes.append("A live model cannot cross to the backend's process, so the whole was run as recorded.")
    return Recorded(recording.program, _original(opened, recording), notes, left_out)


def _original(opened: Opened, recording: Recording) -> dict[str, Any] | None:
    """The request that runs the user's own file: see `worker.aten_case`."""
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
def _module_paths(model: Any) -> Iterator[tuple[Callable[..., Any], Callable[[], str]]]:
    """A way to run the model, and one to ask which of its modules is running."""
    stack = [""]
    if isinstance(model, torch.fx.GraphModule) and any(
        "nn_module_stack" in node.meta for node in model.graph.nodes
    ):
        yield _Exported(model, stack).call, lambda: stack[-1]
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
        yield model, lambda: stack[-1]


class _Exported(torch.fx.Interpreter):
    """An exported graph is flat; its nodes remember the modules that they came from."""

    def __init__(self, module: torch.fx.GraphModule, stack: list[str]) -> None:
        super().__init__(module)
        self.extra_traceback = False
        self._stack = stack

    def call(self, *args: Any, **kwargs: Any) -> Any:
        spec = getattr(self.module, "_in_spec", None)
        if spec is None:
            return self.run(*args, *kwargs.values())
        flat = torch.fx._pytree.tree_flatten_spec((args, kwargs), spec)
        return self.graph.process_outputs(self.run(*flat, enable_io_processing=False))

    def run_node(self, node: torch.fx.Node) -> Any:
        modules = list(node.meta.get("nn_module_stack", {}).values())
        self._stack[:] = [modules[-1][0] if modules else ""]
        if node.target is torch.ops.higher_order.cond:
            (condition, if_true, if_false, operands), _ = self.fetch_args_kwargs_from_env(node)
            return (if_true if condition else if_false)(*operands)
        return super().run_node(node)
