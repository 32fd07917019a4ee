"""`assert_matches`: judges a user's own kernel against their reference function, in their own process."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from ..._dialects import Evaluation, Precision, Value, aten
from ..._dialects.aten.arrays import is_representable, storage_of, to_numpy
from ..._dialects.aten.schema import written as writes
from ..._errors import InvalidProgram, NoReference, UsageError
from ..._judge import Outcome, Symptom, Verdict, judge
from ..._judge.outcome import Doubt
from ..._program import dtypes
from ..._report.listing import samples
from ..._report.text import counted
from . import memory, plain
from .escapes import same_bits
from .reference import ARGUMENTS, GRADIENTS, RESULT, Expectation, everything, expectation, input_name
from .trees import Path, Tree, Unlike, as_subscripts, paired, tree_of

_TF32 = dict.fromkeys(("float32", "complex64"), "tfloat32")
_SHOWN = 4


class _Failure(Exception):
    """The assertion fails before the judge is asked. The message is for the user."""


def compare(
    function: Callable[..., Any],
    reference: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    tf32: bool,
    strict: bool,
) -> tuple[bool, str]:
    """Whether the assertion fails, and a message. An exception of `function` is not caught."""
    arguments = tree_of((tuple(args), dict(kwargs)), holders=True)
    if not all(map(is_representable, arguments.tensors())):
        raise UsageError("Only dense tensors can be judged. Pass their values, and convert in the function.")
    with _plain_pytorch():
        wanted = expectation(reference, arguments)
        comparison = _KernelCall(function, arguments, wanted)
    try:
        comparison.call()
        with _plain_pytorch():
            actual, labels = comparison.values()
    except _Failure as failure:
        return True, str(failure)
    if not actual:
        return False, ""
    # PyTorch's own scatters add in place, and kernels for accelerators are usually compiled to flush.
    on_device = any(tensor.device.type != "cpu" for tensor in arguments.tensors())
    precision = Precision({}, _TF32 if tf32 else {}, flushes_subnormals=on_device, adds_in_place=True)
    with _plain_pytorch():
        outcome = judge(wanted.program, comparison.expected, actual, precision)
    return _ruling(outcome, comparison.name, labels, strict)


@contextlib.contextmanager
def _plain_pytorch() -> Iterator[None]:
    """Turn off the caller's modes. They are meant for the kernel, and would change the reference."""
    with torch.inference_mode(False), torch.autocast("cpu", enabled=False), torch.device("cpu"):
        yield


def _evaluated(wanted: Expectation, inputs: int) -> Evaluation:
    program = wanted.program
    try:
        has_result = program.outputs or any(map(writes, program.nodes))
        expected = aten.evaluate(program) if has_result else Evaluation({})
    except (InvalidProgram, NoReference) as error:
        raise UsageError(f"The reference cannot be computed in float64: {str(error).rstrip('.')}.") from error
    # What the reference writes to besides its arguments, such as a module's statistics, is not compared.
    names = {*program.outputs, *map(input_name, range(inputs))}
    values = {name: value for name, value in expected.values.items() if name in names}
    if not values and all(leaf is None or path in wanted.untouched for path, leaf in wanted.leaves.items()):
        raise UsageError("The reference returns nothing, and writes to no argument. Return its result.")
    return replace(expected, values=values)


class _KernelCall:
    """Calls the function once, and checks all that needs no judge: structure, plain values and memory."""

    def __init__(self, function: Callable[..., Any], arguments: Tree, wanted: Expectation) -> None:
        self.name = getattr(function, "__name__", type(function).__name__)
        self._function, self._arguments, self._wanted = function, arguments, wanted
        self._given = arguments.tensors()
        self.expected = _evaluated(wanted, len(self._given))
        self._before = dict(arguments.leaves((ARGUMENTS,)))
        self._forms = list(map(memory.form_of, self._given))
        self._storages = memory.Storages([*self._given, *memory.captured(function)])
        self._got: dict[Path, Any] = {}

    def call(self) -> None:
        args, kwargs = self._arguments.value
        result = memory.on_poisoned_memory(
            lambda: self._function(*args, **kwargs), self.expected, self._given
        )
        asked = self._wanted.tree.children[GRADIENTS].children
        gradients = {place: tensor.grad for place, tensor in enumerate(self._given) if place in asked}
        try:
            self._got = dict(paired(self._wanted.tree, everything(result, self._arguments, gradients)))
        except Unlike as unlike:
            raise self._wrong(unlike.path, unlike.how) from None

    def values(self) -> tuple[dict[str, np.ndarray], dict[str, str]]:
        """The arrays that the judge must rule on, and what to call each in a message. Raises _Failure."""
        wanted = self._wanted
        self._check_leaves()
        written = {
            name: place
            for place in range(len(self._given))
            if (name := input_name(place)) in self.expected.values
        }
        self._check_memory(list(written.values()))
        actual, labels = {}, {}
        for name, paths in wanted.outputs.items():
            actual[name] = self._array(paths, self.expected.values[name])
            others = f" and the {counted(len(paths) - 1, 'number')} after it" * (len(paths) > 1)
            labels[name] = _label(paths[0]) + others
        for name, place in written.items():
            actual[name], labels[name] = to_numpy(self._given[place]), f"input tensor {place}, afterwards"
        return actual, labels

    def _check_leaves(self) -> None:
        wanted, incomparable = self._wanted, []
        judged = {path for paths in wanted.outputs.values() for path in paths}
        for path, got in self._got.items():
            right = wanted.leaves[path]
            if path in wanted.untouched:
                if got is not self._before[path] and not self._equal(right, got):
                    raise _Failure(f"{self.name} replaces {_label(path, '')}, and the reference does not.")
                if isinstance(got, np.ndarray) and not same_bits(right, got):
                    raise _Failure(f"{self.name} changes {_label(path, '')}, and the reference does not.")
                continue
            try:
                flaw = plain.other_kind(right, got)
                if not flaw and path not in judged:
                    flaw = plain.other_value(right, got, wanted.escaped)
            except plain.Incomparable as error:
                incomparable.append(f"It is not known whether {self.name} is right: {_label(path)} {error}.")
            if flaw:
                raise self._wrong(path, flaw)
            if isinstance(got, torch.Tensor) and not is_representable(got):
                raise self._wrong(path, "is a tensor that is not dense")
        if incomparable:
            raise _Failure(incomparable[0])

    @staticmethod
    def _equal(right: Any, got: Any) -> bool:
        try:
            return not (plain.other_kind(right, got) or plain.other_value(right, got, False))
        except plain.Incomparable:
            return False

    def _check_memory(self, written: Sequence[int]) -> None:
        given = self._given
        outputs = {
            _label(path): leaf
            for path, leaf in self._got.items()
            if isinstance(leaf, torch.Tensor) and path not in self._wanted.untouched
        }
        writable = [given[place] for place in written]
        reshapable = [leaf for path, leaf in self._before.items() if path not in self._wanted.untouched]
        changes = self._storages.changes(writable)
        for place, tensor in enumerate(given):
            exempt = any(tensor is other for other in (*writable, *reshapable))
            reshaped = memory.form_of(tensor) != self._forms[place] and not exempt
            changed = changes.get(storage_of(tensor))
            if reshaped or (changed is not None and memory.bytes_in(tensor, changed).any()):
                raise _Failure(f"{self.name} changes input tensor {place}, and the reference does not.")
        for tensor in outputs.values():
            if storage_of(tensor) in changes:
                memory.bytes_in(tensor, changes[storage_of(tensor)])[...] = False
        inputs = {f"input tensor {place}": given[place] for place in (*written, *range(len(given)))}
        for label, tensor in (*inputs.items(), *outputs.items()):
            if (changed := changes.get(storage_of(tensor))) is not None and changed.any():
                stray = np.unique(np.flatnonzero(changed) // tensor.element_size())
                raise _Failure(
                    f"{self.name} writes beside {label}: {counted(len(stray), 'element')} of its storage, "
                    f"from element {stray[0]:,} on. The tensor starts at element {tensor.storage_offset():,}."
                )

    def _array(self, paths: Sequence[Path], expected: Value) -> np.ndarray:
        got = self._got[paths[0]]
        if isinstance(got, torch.Tensor | np.ndarray):
            return to_numpy(got) if isinstance(got, torch.Tensor) else got
        numbers = [plain.as_python(self._got[path]) for path in paths]
        dtype = dtypes.numpy_dtype(expected.dtype)
        try:
            values = np.array(numbers, None if dtypes.is_float(expected.dtype) else dtype)
        except OverflowError:
            raise self._wrong(paths[0], f"is beyond the range of {expected.dtype}") from None
        return dtypes.convert(values, expected.dtype).reshape(expected.data.shape)

    def _wrong(self, path: Path, how: str) -> _Failure:
        return _Failure(f"{self.name} is wrong: {_label(path)} {how}.")


def _label(path: Path, when: str = " after the call") -> str:
    part, steps = path[0], path[1:]
    if part == GRADIENTS:
        return f"the gradient of input tensor {steps[0]}"
    if part == RESULT:
        indexed = len(steps) == 1 and isinstance(steps[0], int)
        return f"result {steps[0]}" if indexed else f"result{as_subscripts(steps)}" if steps else "the result"
    return f"{('args', 'kwargs')[steps[0] == 1]}{as_subscripts(steps[1:])}{when}"


def _ruling(outcome: Outcome, name: str, labels: Mapping[str, str], strict: bool) -> tuple[bool, str]:
    if outcome.verdict is Verdict.OK:
        return False, ""
    if outcome.verdict is Verdict.UNDECIDED:
        if outcome.doubt in (Doubt.OPEN, Doubt.REFERENCE):
            return False, f"{name} differs from the reference, but may: {outcome.reason}."
        return True, f"These inputs cannot tell whether {name} is right: {outcome.reason}. Choose others."
    label, mismatch = labels[outcome.subject], outcome.mismatch
    if mismatch is None:
        hint = " Give the reference the kernel's own dtypes: opvet widens it." * (
            outcome.symptom is Symptom.DTYPE
        )
        return True, f"{name} is wrong: {label}{outcome.reason.removeprefix(outcome.subject)}.{hint}"
    places = np.argwhere(mismatch.bad)[:_SHOWN].tolist()
    allowed = ", ".join(f"{mismatch.allowance[tuple(place)]:.2g}" for place in places)
    expected, actual = samples(outcome)
    count = f"{np.count_nonzero(mismatch.bad):,} of the {counted(mismatch.bad.size, 'element')}"
    lines = [
        f"{name} is {outcome.verdict}: {count} of {label} ({mismatch.dtype}{list(mismatch.bad.shape)})",
        f"  At        {', '.join(map(str, places))}",
        f"  Expected  {expected}",
        f"  Got       {actual}",
        f"  Allowed   [{allowed}]",
    ]
    if np.isfinite(mismatch.excess):
        lines.append(f"  Worst     {mismatch.excess:.3g} times what correct arithmetic may be off by")
    return strict or outcome.verdict is Verdict.WRONG, "\n".join(lines)
