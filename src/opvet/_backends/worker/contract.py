"""What an adapter's class `Backend` provides. A plug-in uses plain dicts, and need not import this."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Literal, Protocol, TypedDict

import numpy as np


class _SwitchRequired(TypedDict):
    options: Mapping[str, str]


class Switch(_SwitchRequired, total=False):
    """A setting that may cure a fault. opvet tries each switch on a finding."""

    finer: Sequence[Switch]  # the switches to try next, if this one cures the fault
    restart: bool  # whether it takes effect only in a new process
    name: str  # words for the report, if the option is not one of the runtime's own
    after_conversion: bool  # whether it leaves the work of `Facts.converter` as it is


class _FactsRequired(TypedDict):
    dialect: Literal["aten", "onnx"]
    device: str  # as it follows the colon in `--backend`
    versions: Mapping[str, str]  # by package


class Facts(_FactsRequired, total=False):
    """What `Adapter.describe` says of a backend."""

    environment: Mapping[str, str]  # the hardware, driver and settings that a bug report should state
    notes: Sequence[str]  # sentences on what a verdict means here, which every report repeats
    fuses: bool  # whether it compiles graphs, so that neighbouring nodes affect each other
    pack: int  # how many independent cases are best compiled as one graph
    # Whether a graph that it has just run is quick to run again. A timed sweep then feeds it other values.
    keeps_kernels: bool
    patience: float  # seconds after which a small case counts as hung
    switches: Sequence[Switch]
    axes: Mapping[str, Sequence[str]]  # the values of each option that a sweep tries besides the default
    # Whether it exports an ATen case for inference, and hands nodes to a delegate. A sweep then makes
    # weights constants, and leaves out strided inputs and gradients.
    lowers: bool
    # Whether it only exports an ATen case. `run` then gives the bytes of an ONNX model, and then the values
    # for its inputs `input_0` and so on. opvet runs that model in its reference, and blames the export.
    exports: bool
    # An operator of one float tensor that the delegate leaves to the host, such as "aten.erfinv".
    # `opvet backends --check` requires a graph that holds it to be declined.
    host_only: str
    # The "operators" (of Core ATen, without overloads) and "dtypes" that it has kernels for, if it knows.
    # A sweep tries the others only now and then.
    takes: Mapping[str, Sequence[str]]
    # Words for the step that turns a model into the runtime's own format, such as "TVM's ONNX importer".
    # Each finding then says whether that step is at fault, or that this is not known.
    converter: str


class Converted(TypedDict, total=False):
    """What an adapter can tell of a converted model. Each key allows one test of the converter."""

    digest: str  # equal for two cases only if their converted models are the same
    shapes: Sequence[Sequence[int | None] | None]  # that it declares for its results; None where unknown
    results: Sequence[np.ndarray]  # of the converted model on other kernels, such as reference kernels
    died: bool  # whether the converter's own process did; `run` then raises, and the case is a crash


class StatedPrecision(TypedDict, total=False):
    """What a runtime says of its own arithmetic. The judge allows it nothing that it does not state."""

    everywhere: Mapping[str, str]  # the narrower type that it computes a dtype in: {"float32": "bfloat16"}
    matrix: Mapping[str, str]  # the same, for matrix products and convolutions only
    flushes_subnormals: bool
    adds_in_place: bool
    rounds_partial_sums: bool
    sums_in_half: bool
    coarse_trigonometry: bool


class Adapter(Protocol):
    """Runs cases on one runtime. `options` are the user's `--option` pairs, and those of a switch.

    These methods are optional:

    - `feed(loaded, case)` gives what `load` would, but for the model that `loaded` has compiled already:
      `case` differs only in its inputs. It raises NotImplementedError if that model cannot take them.
      Without this method every call loads its model anew, and faults of later calls go unseen.
    - `reread(loaded)` gives the results of that run again, as the runtime's memory holds them now. It is
      needed only if `run` returns copies of what a user would get.
    - `precision(loaded)` gives a `StatedPrecision` for this case.
    - `kernel(loaded)` gives `{file name: source}` of the kernels generated for the case just run.
    - `converted(loaded)` gives a `Converted`. It is called when `kernel` is, which is only for findings.
    - `damage(loaded)` gives `["input changed", name]` if the run changed an input, or
      `["stray write", name]` if it changed the memory beside one. Without this method, the worker
      compares the arrays of an ONNX case before and after.
    - `overlaps(loaded)` gives `[tensor, places]` for each input (by name) and result (by place): the
      places of the results that share memory with it. Without this method, aliasing is not judged.
    - `left_out(loaded)` gives `[node index, reason]` for each node of which a part ran on the host. Such
      a case can fail, but it cannot pass. An exception from `load` may have an attribute `left_out` of
      the same form. It names the nodes that were declined, so that the rest of a pack can still run.
    """

    def __init__(self, device: str, options: Mapping[str, str]) -> None:
        """Import the runtime and find the device, which is "" if the user named none.

        An exception ends the command with exit status 2. Its message should name the cause and the cure.
        """

    def describe(self) -> Facts: ...

    def load(self, case: Any, options: Mapping[str, str]) -> Any:
        """Compile a `cases.OnnxCase` or a `cases.AtenCase`. Any exception declines it."""

    def run(self, loaded: Any) -> Sequence[np.ndarray]:
        """Run what `load` returned, and give the results in order.

        NotImplementedError declines the case after all, as when it ran on another device.
        MemoryError does too. ConnectionError, here or in `load`, says that the device is gone, and ends
        the run as incomplete. A bug in the adapter's own lines, such as a KeyError or a TypeError, leaves
        the case undecided. Any other exception is a crash.
        """

    def script(self, options: Mapping[str, str]) -> dict[str, str]:
        """Lines for `repro.py` that use only the runtime and NumPy: "imports" and "run".

        The repro imports `os`, `sys` and `platform` itself, and sets `os.environ` ahead of any preload.

        ONNX: "run" finds the path `model` and the dict `inputs`, and leaves the list `outputs`.
        ATen: "imports" also sets `device`; "run" is an expression that wraps the function `model`,
        such as `torch.compile(model)`, or just "model". In it, the words CONSTANTS and DYNAMIC stand for the
        places of the constant inputs, and for the inputs' dynamic axes. "definitions" is optional text that
        precedes `model`. A key `KEY=VALUE` holds the line that sets that value of an axis.
        """
