"""A call of each operator in each dtype, from the sweep's own forms and from the runtimes' samples."""

from __future__ import annotations

import itertools
import math
import random
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from opvet._cases import borrowed, cover
from opvet._cases.families import FAMILIES
from opvet._dialects import Precision, Trait, aten, dialect
from opvet._dialects.onnx.interpreter import Run
from opvet._errors import InvalidProgram, NoReference
from opvet._program import Program, dtypes, edits, roles

VALUES = ("even", "uneven", "masked", "offset")
_MOST_ELEMENTS = 1 << 14
_STOCK_OVERFLOWS = {("aten.cosine_embedding_loss", "float16")}  # in a product of norms: a fault of PyTorch
_IN_ANY_ORDER = ("aten.linalg_eig", "aten.linalg_eigvals", "aten._linalg_eigvals")
PYTORCH = Precision(adds_in_place=True)


@dataclass(frozen=True)
class Sample:
    family: str
    dtype: str
    values: str
    program: Program
    precision: Precision = PYTORCH
    own: Mapping[str, Callable[[], np.ndarray]] = field(default_factory=dict)  # other ways to the one result

    def __str__(self):
        shapes = ", ".join(str(list(tensor.shape)) for tensor in self.program.inputs.values())
        return f"{' + '.join(self.program.ops)} of {self.values} {self.dtype} {shapes}"

    def variants(self, expected):
        """Results that the judge must allow, by name."""
        program, stock = self.program, aten.stock if self.program.dialect == "aten" else _in_numpy
        found = {label: dict.fromkeys(expected.values, compute()) for label, compute in self.own.items()}
        traits = dialect(program.dialect).traits(program.nodes[0])
        if (program.ops[0], self.dtype) not in _STOCK_OVERFLOWS:
            found["stock kernel"] = stock(program)
        if Trait.APPROXIMATED in traits:
            found["approximated"] = {
                name: value.data + 8 * min(dtypes.float_format(value.dtype).roundoff, 2**-24)
                for name, value in expected.values.items()
                if len(expected.values) == 1 and dtypes.is_float(value.dtype)
            }
        if self.dtype in ("float16", "bfloat16") and len(program.nodes) == 1 and Trait.EXACT not in traits:
            found["in float32"] = stock(edits.retyped(_built(program), self.dtype, "float32"))
        if program.ops[0] in _IN_ANY_ORDER:
            found["another order"] = {name: value.data[..., ::-1] for name, value in expected.values.items()}
        for label, results in found.items():
            values = expected.values.items()
            if results and all(results[name].shape == value.data.shape for name, value in values):
                yield (
                    label,
                    {name: dtypes.convert(np.asarray(results[name]), value.dtype) for name, value in values},
                )


class _InFloat32(Run):
    def operand(self, operand, kernel):
        values = super().operand(operand, kernel)
        narrows = operand and not kernel.moves and operand.dtype in ("float32", "float16", "bfloat16")
        return values.astype(np.float32) if narrows else values


def _in_numpy(program):
    """An ONNX Program as ordinary CPU kernels compute it."""
    try:
        return {name: value.data for name, value in _InFloat32(program.opsets).program(program).items()}
    except (InvalidProgram, NoReference):
        return None


def _built(program):
    return replace(program, inputs={key: replace(t, data=t.values) for key, t in program.inputs.items()})


def data_of(program):
    return [name for name in roles.data_inputs(program) if dtypes.is_float(program.inputs[name].dtype)]


def reshaped(values, kind, dtype, generator):
    """Even values, made uneven, masked or offset."""
    wide = dtypes.widen(values)
    if kind == "uneven":
        wide = wide * 10 ** generator.uniform(-1.5, 1.5, wide.shape)
    elif kind == "masked":
        wide = np.where(generator.random(wide.shape) < 0.25, -1e4 if dtype == "float16" else -1e9, wide)
    elif kind == "offset":
        wide = wide + (8 if dtypes.float_format(dtype).digits < 16 else 100)
    return dtypes.convert(np.asarray(wide), dtype)


def with_values(program, kind, seed):
    """Its first data operand takes such values. None if it has none to change."""
    names = [name for name in data_of(program) if program.inputs[name].size > 1][:1]
    if kind == "even" or not names:
        return program if kind == "even" else None
    tensor = program.inputs[names[0]]
    values = reshaped(tensor.values, kind, tensor.dtype, np.random.default_rng(seed))
    return edits.with_inputs(program, {names[0]: replace(tensor, data=values)})


def _calls(name, seed, lent):
    seen = set()
    for family in FAMILIES:
        for form in family.forms_in(name):
            for dtype in form.dtypes:
                if (form.operator, dtype) not in seen:
                    seen.add((form.operator, dtype))
                    yield (
                        family.name,
                        dtype,
                        cover.example(form, dtype, random.Random(f"{seed}{form.op}{dtype}")),
                    )
    for sample in borrowed.samples(name, math.inf) if lent else ():
        wanted = [dtype for dtype in (sample.dtype, *sample.dtypes) if (sample.op, dtype) not in seen]
        if wanted and sample.program and sample.program.elements > 3:
            for dtype in dict.fromkeys(wanted):
                seen.add((sample.op, dtype))
                yield "others", dtype, edits.retyped(sample.program, sample.dtype, dtype)


def of_operators(name, seed=0, kinds=4, lent=True):
    """For the dialect with this name. Each float call comes with as many `kinds` of values, taken in turn."""
    turn = itertools.cycle(VALUES)
    for number, (family, dtype, program) in enumerate(_calls(name, seed, lent)):
        if program.elements > _MOST_ELEMENTS:
            continue
        for kind in itertools.islice(turn, kinds) if data_of(program) else VALUES[:1]:
            if changed := with_values(program, kind, [seed, number]) or (kinds == 1 and program):
                yield Sample(family, dtype, kind if changed is not program else "even", changed)
        if kinds == 1 and number % 3 == 0:
            next(turn)  # or a dtype would always meet the same values
