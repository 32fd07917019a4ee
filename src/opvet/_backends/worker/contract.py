"""What an adapter's class `Backend` provides. A plug-in needs to import nothing to match it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import numpy as np


class Adapter(Protocol):
    """`options` are the user's `--option` pairs, with those of a switch laid over them.

    An ONNX `case` has "model" (serialised bytes, or the path of the user's own file), "inputs"
    (pairs of name and array) and "outputs" (names). It has "half_quantised" if a product with a constant
    weight has just one operand dequantised. An ATen `case` is described in `aten_case`.

    These methods are optional:

    - `precision(loaded)`: `{"everywhere": {"float32": "bfloat16"}, "matrix": {...}}`, the narrower
      types that the runtime says it computes this case in. Beside them, each of "flushes_subnormals",
      "adds_in_place", "rounds_partial_sums" and "coarse_trigonometry" is True if the device may do that.
    - `kernel(loaded)`: `{file name: source}` of the kernels generated for the case just run.
    - `damage(loaded)`: `[symptom, input name]` if the run changed an input or the memory beside it.
      Without it, the worker compares the arrays of an ONNX case before and after.
    - `left_out(loaded)`: `[node index, reason]` for each node of which a part ran on the host. Such a case
      can fail, but not pass. An exception of `load` may hold the same as its attribute `left_out`: the
      nodes for whose sake it declines, so that the rest of a pack can go on.
    """

    def __init__(self, device: str, options: Mapping[str, str]) -> None:
        """Import the runtime and find the device, which is "" if the user named none.

        An exception ends the command with exit status 2: its message names the cause and the cure.
        """

    def describe(self) -> dict[str, Any]:
        """Facts about the backend. Only the first three are required.

        - "dialect": "aten" or "onnx".
        - "device": the device's name, as it follows the colon in `--backend`.
        - "versions": version by package.
        - "environment": hardware, driver and settings that a bug report should state.
        - "fuses": whether it compiles graphs, so that neighbouring nodes affect each other.
        - "pack": how many independent cases are best compiled as one graph.
        - "patience": seconds after which a small case counts as hung.
        - "switches": settings that may cure a fault, each `{"options": {...}}`, with "finer"
          switches to try if it does, and "restart": true if it takes effect only in a new process.
        - "host_only": for an ATen delegate, an operator of one float tensor that it leaves to the host,
          such as "aten.erfinv". `opvet backends --check` requires a graph that holds it to be declined.
        - "lowers": whether it exports an ATen case for inference, and hands nodes to a delegate. A sweep then
          makes weights constants, and leaves out strided inputs and gradients.
        - "takes": the "operators" (of Core ATen, without overloads) and "dtypes" that it has kernels for,
          where it knows. A sweep tries the others only now and then.
        - "axes": the values of each option that a sweep tries besides the default.
        """

    def load(self, case: Mapping[str, Any], options: Mapping[str, str]) -> Any:
        """Compile a case. Any exception means that the backend declines it."""

    def run(self, loaded: Any) -> Sequence[np.ndarray]:
        """The results, in order.

        NotImplementedError declines the case after all, as when it ran on another device.
        MemoryError does too. ConnectionError, here or in `load`, says that the device is gone, and ends
        the run as incomplete. A slip in the adapter's own lines, such as a KeyError or a TypeError, leaves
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
