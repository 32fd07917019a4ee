"""The ways in which faults spoil a result. Each gets a copy of the right one, and may give None."""

from dataclasses import replace

import numpy as np

from opvet._dialects import try_evaluate
from opvet._program import dtypes, edits

from .samples import data_of

_NARROWER = {"float64": "float16", "float32": "bfloat16", "float16": "float8_e5m2", "bfloat16": "float8_e5m2"}


def _is_float(values):
    return dtypes.is_float(dtypes.name_of(values.dtype))


def _changed(values):
    if values.dtype == bool:
        return ~values
    return dtypes.widen(values) * 1.25 if _is_float(values) else values ^ values.dtype.type(1)


def one_element(sample, name, values, random):
    place = random.integers(values.size)
    values.flat[place] = _changed(values).flat[place]
    return values


def last_row(sample, name, values, random):
    """It keeps what the row before it held."""
    rows = values.reshape(-1, values.shape[-1] if values.ndim > 1 else 1)
    if len(rows) < 2:
        return None
    rows[-1] = rows[-2]
    return rows.reshape(values.shape)


def swap(sample, name, values, random):
    first, second = random.integers(values.size, size=2)
    values.flat[first], values.flat[second] = values.flat[second], values.flat[first]
    return values


def sign(sample, name, values, random):
    if values.dtype.kind in "bu":
        return None
    place = random.integers(values.size)
    values.flat[place] = -values.flat[place]
    return values


def zeros(sample, name, values, random):
    return np.zeros_like(values)


def small_scale(sample, name, values, random):
    return np.asarray(dtypes.widen(values) * 1.06) if _is_float(values) else None


def nan(sample, name, values, random):
    if not _is_float(values):
        return None
    values.flat[random.integers(values.size)] = np.nan
    return values


def _on_other_operands(sample, name, change, names):
    inputs = sample.program.inputs
    changed = {key: replace(inputs[key], data=change(inputs[key])) for key in names}
    results = try_evaluate(edits.with_inputs(sample.program, changed)) if changed else None
    return results and results.values[name].data


def dropped_term(sample, name, values, random):
    def without_the_last(tensor):
        kept = tensor.values.copy()
        kept[..., -1:] = 0
        return kept

    first = [key for key in data_of(sample.program) if sample.program.inputs[key].shape][:1]
    return _on_other_operands(sample, name, without_the_last, first)


def narrower_type(sample, name, values, random):
    def rounded(tensor):
        through = dtypes.convert(dtypes.widen(tensor.values), _NARROWER.get(tensor.dtype, tensor.dtype))
        return dtypes.convert(dtypes.widen(through), tensor.dtype)

    return _on_other_operands(sample, name, rounded, data_of(sample.program))


SPOILS = {
    spoil.__name__.replace("_", " "): spoil
    for spoil in (one_element, last_row, swap, sign, zeros, small_scale, dropped_term, nan, narrower_type)
}
