"""Someone's own kernel, judged against a reference function in their own process."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from .._backends.worker import memory
from .._dialects import Evaluation, Precision, aten
from .._dialects.aten.arrays import is_float, is_representable, storage_of, to_numpy
from .._dialects.aten.record import Recording, record
from .._errors import InvalidProgram, Unclaimed, UsageError, first_line
from .._judge import Outcome, Symptom, Verdict, judge
from .._program import dtypes
from .._report.listing import samples
from .._report.text import counted

_TF32 = Precision(matrix=dict.fromkeys(("float32", "complex64"), "tfloat32"))
_LAWFUL = ("leaves the differing elements open", "sides with the backend")  # of undecided outcomes
_SHOWN = 4
_WAYS_OUT = (torch.Tensor.numpy, torch.Tensor.__array__, torch.Tensor.tolist)
_CURE = "Write it with PyTorch's own deterministic operators."


def compare(
    function: Callable[..., Any],
    reference: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    tf32: bool,
    strict: bool,
) -> tuple[bool, str]:
    """Whether the assertion fails, and what there is to say. The function's own exceptions go on."""
    given = _tensors((args, kwargs))
    if not all(map(is_representable, given)):
        raise UsageError("Only dense tensors can be judged. Pass their values, and convert in the function.")
    before = [np.array(to_numpy(tensor)) for tensor in given]
    with _plain_pytorch():
        recording, returned = _recorded(reference, args, kwargs)
    program = recording.program
    try:
        with _plain_pytorch():
            expected = aten.evaluate(program)
    except (InvalidProgram, Unclaimed) as error:
        raise UsageError(f"The reference cannot be computed in float64: {str(error).rstrip('.')}.") from error
    results = _tensors(_on_poisoned_memory(lambda: function(*args, **kwargs), expected, given))
    name = getattr(function, "__name__", type(function).__name__)
    if len(results) != len(returned):
        return True, f"{name} gives {counted(len(results), 'tensor')}, and the reference {len(returned)}."
    if not all(map(is_representable, results)):
        return True, f"{name} gives a tensor that is not dense."
    actual, labels = {}, {}
    for output, place in zip(program.outputs, recording.places, strict=True):
        actual[output] = to_numpy(results[place])
        labels[output] = "the result" if len(results) == 1 else f"result {place}"
    written = set()
    for place, tensor in enumerate(given):
        if (value := _input_name(place)) in expected.values.keys() - program.outputs:
            actual[value], labels[value] = to_numpy(tensor), f"input tensor {place}, afterwards"
            written.add(storage_of(tensor))
    for place, (tensor, values) in enumerate(zip(given, before, strict=True)):
        if storage_of(tensor) not in written and to_numpy(tensor).tobytes() != values.tobytes():
            return True, f"{name} changes input tensor {place}, and the reference does not."
    # What the reference writes to besides its arguments, such as a module's statistics, is its own affair.
    expected = replace(expected, values={key: expected.values[key] for key in actual})
    rounds = [(actual, labels)]
    for place, first in enumerate(returned):
        if first != place:  # the reference returns one tensor twice
            output = program.outputs[recording.places.index(first)]
            rounds.append(
                ({**actual, output: to_numpy(results[place])}, {**labels, output: f"result {place}"})
            )
    with _plain_pytorch():
        return max(
            _ruling(judge(program, expected, values, _TF32 if tf32 else None), name, names, strict)
            for values, names in rounds
        )


@contextlib.contextmanager
def _plain_pytorch() -> Iterator[None]:
    """The caller's modes are meant for the kernel, and would change the reference."""
    with torch.inference_mode(False), torch.autocast("cpu", enabled=False), torch.device("cpu"):
        yield


def _tensors(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _input_name(place: int) -> str:
    return f"argument{place}"


def _recorded(
    reference: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[Recording, list[int]]:
    """With, for each tensor that it returns, the first place at which it returns that one."""
    returned: list[int] = []

    def run(*own_args: Any, **own_kwargs: Any) -> Any:
        with _WithinPyTorch():
            result = on_host(*own_args, **own_kwargs)
        identities = [id(tensor) for tensor in _tensors(result)]
        returned.extend(map(identities.index, identities))
        return result

    copies = _on_host((args, kwargs))
    names = [(_input_name(place), tensor) for place, tensor in enumerate(_tensors(copies))]
    on_host = reference
    try:
        if isinstance(reference, torch.nn.Module):
            on_host = copy.deepcopy(reference).cpu()
        recording = record(run, *copies, names=names)
    except UsageError:
        raise
    except Exception as error:
        raise UsageError(
            f"The reference does not run on CPU copies of the arguments: {first_line(error)}. "
            "Pass it every tensor as an argument, and take the device from those."
        ) from error
    _require_computed(recording)
    return recording, returned


def _on_host(tree: Any) -> Any:
    """Copies with the same strides, which share memory wherever the originals do."""
    storages: dict[int, Any] = {}
    copies: dict[int, torch.Tensor] = {}

    def copied(tensor: torch.Tensor) -> torch.Tensor:
        if id(tensor) not in copies:
            plain = tensor.detach().resolve_conj().resolve_neg()
            if (key := storage_of(tensor) if plain.is_set_to(tensor) else id(tensor)) not in storages:
                own = plain.untyped_storage()
                storages[key] = own.clone() if own.device.type == "cpu" else own.cpu()
            view = torch.empty(0, dtype=plain.dtype, device="cpu")
            view.set_(storages[key], plain.storage_offset(), plain.shape, plain.stride())
            copies[id(tensor)] = view.requires_grad_(tensor.requires_grad)
        return copies[id(tensor)]

    return tree_map_only(torch.Tensor, copied, tree)


def _require_computed(recording: Recording) -> None:
    """What the recorder did not see computed has the rounding errors of its own dtype, unaccounted for."""
    program = recording.program
    if recording.frozen:
        raise UsageError(f"The reference cannot be computed in float64: {min(recording.frozen)}. {_CURE}")
    if not program.nodes and not program.outputs:
        raise UsageError("The reference returns no tensor, and writes to none. Return its result.")


class _WithinPyTorch(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _WAYS_OUT and is_float(args[0].dtype):
            raise UsageError(f"The reference computes outside PyTorch, after `{func.__name__}`. {_CURE}")
        return func(*args, **(kwargs or {}))


def _on_poisoned_memory(call: Callable[[], Any], expected: Evaluation, given: Sequence[torch.Tensor]) -> Any:
    """An allocator hands back a block that may hold the right answer, so writing nothing could pass."""
    sizes = [value.data.size * dtypes.numpy_dtype(value.dtype).itemsize for value in expected.values.values()]
    for device in {tensor.device for tensor in given if tensor.device.type != "cpu"}:
        blocks = [torch.full((size,), memory.POISON, dtype=torch.uint8, device=device) for size in sizes * 2]
        del blocks
    memory.poison(memory.POISON, sizes)
    try:
        return call()
    finally:
        memory.stop_poisoning()


def _ruling(outcome: Outcome, name: str, labels: Mapping[str, str], strict: bool) -> tuple[bool, str]:
    if outcome.verdict is Verdict.OK:
        return False, ""
    if outcome.verdict is Verdict.UNDECIDED:
        if outcome.reason.endswith(_LAWFUL):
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
