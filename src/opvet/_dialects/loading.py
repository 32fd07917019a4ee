"""What a dialect's loader takes and gives. Importing this loads neither PyTorch nor onnx."""

from __future__ import annotations

import enum
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from importlib import import_module
from typing import TYPE_CHECKING, Any, Protocol, cast

import numpy as np

from .._errors import UsageError
from .._program import dtypes
from .contract import Model

if TYPE_CHECKING:
    from .aten.loading.opening import OpenedModel


class ModelKind(enum.Enum):
    """What the user gave as a model. The value names it in messages."""

    PYTORCH = "a PyTorch model"
    ONNX = "an ONNX model"
    MIGRAPHX = "a MIGraphX program"


class DoesNotRun(UsageError):
    """A model fails on the inputs that it was given. If its source takes them, that is a faulty export."""

    model: Model


class Arrays(dict[str, np.ndarray]):
    """Inputs read from a file, by name. `x.0` and `x.1` are the items of a sequence `x`."""

    ordered = False  # whether to match them by position if the model does not know their names


@dataclass(frozen=True)
class InputForm:
    """What tells one input of a model from another."""

    name: str
    dtype: str
    rank: int | None  # None if the model does not state it

    def resembles(self, other: InputForm) -> bool:
        same_rank = self.rank == other.rank or None in (self.rank, other.rank)
        return same_rank and dtypes.is_float(self.dtype) == dtypes.is_float(other.dtype)


def itemised(name: str, value: Any) -> dict[str, Any]:
    """An input under its name, or a list of arrays under the names `name.0`, `name.1` and so on."""
    if isinstance(value, (list, tuple)) and value and all(map(_is_array, value)):
        return {f"{name}.{place}": item for place, item in enumerate(value)}
    return {name: value}


def _is_array(value: Any) -> bool:
    return hasattr(value, "ndim") and not isinstance(value, np.generic)


@dataclass(frozen=True)
class DriverOptions:
    """The options that opvet shares with `migraphx-driver`. They apply to every ONNX backend."""

    conversions: tuple[str, ...] = ()  # of "int8", "fp16" and "bf16"
    fills: Mapping[str, int] = field(default_factory=dict)  # 0 or 1, by input
    shapes: Mapping[str, tuple[int, ...]] = field(default_factory=dict)  # by input

    @property
    def flags(self) -> list[str]:
        """The options that are set, as the command line spells them."""
        names = [*self.conversions, *(f"fill{value}" for value in self.fills.values())]
        return [f"--{name}" for name in names + ["input-dim"] * bool(self.shapes)]


@dataclass(frozen=True, eq=False)
class ModelSource:
    """A model as the user gave it, and what they said of its inputs."""

    kind: ModelKind
    model: Any  # an absolute Path, a module or a function
    inputs: Any  # Arrays, a tuple, a dict or None
    dims: Mapping[str, int]
    seed: int
    driver: DriverOptions


@dataclass(frozen=True)
class LeftOut:
    """Calls that could not be recorded as nodes. The Program holds their results as constants."""

    op: str
    reason: str
    random: bool = False
    count: int = 1


@dataclass(frozen=True, eq=False)
class Recorded(Model):
    """A PyTorch model as an ATen Program."""

    left_out: Sequence[LeftOut] = ()
    # If the file draws random numbers, its results cannot be judged. This then runs it, not `original`.
    draws: Mapping[str, Any] | None = None
    stand_ins: frozenset[str] = frozenset()  # the constants that hold the results of `left_out`
    lines: Mapping[str, str] = field(default_factory=dict)  # the module and line behind each node, by its key
    changed: Collection[str] = ()  # the inputs and buffers that the call writes to
    effects: Any = field(default=None, kw_only=True)  # the `Effects` that a later call starts from


@dataclass(frozen=True, eq=False)
class MigraphxModel(Model):
    """A MIGraphX program as an ONNX Program."""

    native: dict[str, Any] | None = None  # like `original`, but only MIGraphX can run it
    conversions: tuple[str, ...] = ()  # that the script asks for


class Loader(Protocol):
    """The package `loading` of a dialect. Both functions raise UsageError for what it cannot load."""

    def load_file(self, source: ModelSource) -> Model:
        """Load a file that is not PyTorch's."""

    def load_pytorch(self, opened: OpenedModel, source: ModelSource) -> Model:
        """Record or export a PyTorch model that `aten.loading.open_model` has opened."""


def loader(dialect: str) -> Loader:
    """The loader that gives Programs of this dialect, imported on first use."""
    return cast(Loader, import_module(f"{__package__}.{dialect}.loading"))
