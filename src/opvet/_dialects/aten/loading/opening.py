"""Opens a PyTorch model on the CPU, and finds the arguments to call it on."""

from __future__ import annotations

import contextlib
import copy
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from ...._backends.worker import user_model
from ...._backends.worker.user_model import Arguments
from ...._errors import UsageError, first_line
from ...loading import Arrays, ModelSource
from . import arguments
from .pretrained import is_pretrained
from .weights import move_to_disk


@dataclass(frozen=True, eq=False)
class OpenedModel:
    """A model on the CPU, with what to call it on."""

    model: Any
    call: Arguments
    path: Path | None
    form: int | None  # which of the file's own calls `call` has the form of, if any; 0 is `inputs`
    notes: tuple[str, ...]
    differentiated: bool = False  # whether opvet runs backward from what it returns
    own: Arguments | None = None  # the file's `inputs`
    dims: Mapping[str, int] = field(default_factory=dict)  # that `call` was made with
    seed: int = 0

    @property
    def later(self) -> list[OpenedModel]:
        """The same on each of the file's `more_inputs`."""
        calls = enumerate(self.own.later if self.own else (), 1)
        return [replace(self, call=call.changed(_on_cpu), form=form, notes=()) for form, call in calls]

    @property
    def label(self) -> str:
        return self.path.name if self.path else "The model"

    @property
    def dynamic_axes(self) -> dict[str, tuple[int, ...]]:
        """Those of each input, if the model is an exported one."""
        nodes = self.model.graph.nodes if isinstance(self.model, torch.fx.GraphModule) else ()
        forms = [node.meta.get("val") for node in nodes if node.op == "placeholder"]
        tensors = [form for form in forms if isinstance(form, torch.Tensor)]
        return {
            name: tuple(axis for axis, size in enumerate(form.shape) if isinstance(size, torch.SymInt))
            for (name, _), form in zip(arguments.named_tensors(self.model, self.call), tensors, strict=False)
        }


def open_model(source: ModelSource, makes_inputs: bool = True) -> OpenedModel:
    """Raises UsageError. A live module that is on a device is copied, and left as it is."""
    path = source.model if isinstance(source.model, Path) else None
    model, own = _open_file(path) if path else (source.model, None)
    if isinstance(model, torch.nn.Module) and any(
        t.device.type != "cpu" for t in user_model.state_of(model).values()
    ):
        model = (model if path else copy.deepcopy(model)).to("cpu")
    if path:
        move_to_disk(user_model.state_of(model).values())
    opened = OpenedModel(model, Arguments((), {}), path, None, (), own=own, seed=source.seed)
    return with_inputs(opened, source.inputs, source.dims, makes_inputs)


def with_inputs(
    opened: OpenedModel, inputs: Any, dims: Mapping[str, int], makes_inputs: bool = True
) -> OpenedModel:
    """The model on these inputs. Without any, it gets its own, or made ones. Raises UsageError."""
    model, own = opened.model, opened.own
    notes: tuple[str, ...] = ()
    if dims and (inputs is not None or not (isinstance(model, torch.fx.GraphModule) or is_pretrained(model))):
        raise UsageError(
            "--dim sets the extents of inputs that opvet makes, and this model's are given. Leave it out."
        )
    if isinstance(inputs, Arrays):
        call = arguments.from_arrays(model, own, inputs)
    elif inputs is not None:
        call = Arguments.of(inputs)
    elif own is not None and not dims:
        call = own
    elif not makes_inputs:
        call = Arguments((), {})
    else:
        call, notes = arguments.make(model, own, dims, opened.seed)
    own_call = own is not None and (
        inputs is None or (isinstance(inputs, Arrays) and call.kwargs.keys() == own.kwargs.keys())
    )
    return replace(opened, call=call.changed(_on_cpu), form=0 if own_call else None, notes=notes, dims=dims)


def _on_cpu(tensor: torch.Tensor) -> torch.Tensor:
    return (
        tensor if tensor.device.type == "cpu" else tensor.detach().cpu().requires_grad_(tensor.requires_grad)
    )


def _open_file(path: Path) -> tuple[Any, Arguments | None]:
    try:
        with _quiet():
            model, call = user_model.open_file(str(path))
    except (Exception, SystemExit) as error:
        if isinstance(error, ModuleNotFoundError) and error.name == "transformers" and path.is_dir():
            raise UsageError(
                f"A Hugging Face folder needs its library: {sys.executable} -m pip install transformers"
            ) from error
        if path.is_dir():
            raise UsageError(
                f"transformers cannot load {path}: {first_line(error)} "
                "If the model has code of its own, load it in a .py file that defines `model` and `inputs`."
            ) from error
        if path.suffix.lower() == ".pt2" and "schema version" in str(error):
            raise UsageError(
                f"{path} is in the format of another PyTorch than opvet's own, which is {torch.__version__}. "
                "Give a .py file that defines `model` and `inputs`: that runs on both."
            ) from error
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


def run_or_refuse(opened: OpenedModel, run: Callable[[], Any]) -> Any:
    """Call `run` without gradients, unless the model needs them. Raises UsageError if the model fails."""
    gradients = opened.differentiated or any(tensor.requires_grad for tensor in opened.call.tensors())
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
