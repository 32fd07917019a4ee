"""The reference against ONNX's own tests of single operators."""

import warnings
from collections import Counter

import numpy as np
import pytest
from onnx import TensorProto, numpy_helper

from opvet._dialects import Precision
from opvet._dialects import onnx as dialect
from opvet._dialects.onnx.interpreter import Run, rounded
from opvet._dialects.onnx.kernels import KERNELS, Typed
from opvet._dialects.onnx.reading import opsets_of, read_node
from opvet._errors import NoReference
from opvet._program import dtypes


def _plain(value):
    if isinstance(value, list):
        return tuple(map(_plain, value))
    if isinstance(value, TensorProto):
        return numpy_helper.to_array(value)
    return None if value is None else np.asarray(value)


def _type_name(declared):
    kind = declared.WhichOneof("value")
    if kind == "tensor_type":
        return dialect.elements.dtype_of(declared.tensor_type.elem_type)
    return (
        f"{'seq' if kind == 'sequence_type' else 'optional'}({_type_name(getattr(declared, kind).elem_type)})"
    )


def _differences(test, got, wanted):
    """Where a tensor is beyond the test's own tolerance, or that of the type it was computed in."""
    assert got.shape == wanted.shape
    dtype = dtypes.name_of(wanted.dtype)
    if not dtypes.is_float(dtype):
        return np.asarray(got != wanted)
    got, wanted = dtypes.widen(dtypes.convert(got, dtype)), dtypes.widen(wanted)
    rtol = max(test.rtol, 4 * dtypes.float_format(dtype).roundoff * (dtype in ("float16", "bfloat16")))
    noise = 4e-7 * (test.model.graph.node[0].op_type == "DFT")  # its zeros were computed in float32
    return ~np.isclose(got, wanted, rtol, test.atol + noise, equal_nan=True)


def _outcome(test, inputs, outputs):
    graph, opsets = test.model.graph, opsets_of(test.model)
    scope = {
        declared.name: Typed(_plain(value), _type_name(declared.type))
        for declared, value in zip(graph.input, inputs, strict=True)
    }
    scope |= {t.name: Typed(a, a.dtype.name) for t in graph.initializer for a in [_plain(t)]}
    names = [declared.name for declared in graph.output]
    try:
        with np.errstate(all="ignore"):
            results = Run(opsets).graph([read_node(node, opsets) for node in graph.node], dict(scope), names)
    except NoReference:
        return "unclaimed"
    wanted = dict(zip(names, map(_plain, outputs), strict=True))
    outcome = "passed"
    for declared in graph.output:
        (got, dtype), values = rounded(results[declared.name]), wanted[declared.name]
        if not isinstance(values, np.ndarray):
            assert (got is None) == (values is None)
            assert not any(
                _differences(test, *pair).any() for pair in zip(got or (), values or (), strict=True)
            )
            continue
        assert dtype == dtypes.name_of(values.dtype)
        differences = _differences(test, got, values)
        if differences.any():
            program = dialect.from_proto(test.model, {name: value.data for name, value in scope.items()})
            found = dialect.open_elements(program, wanted, Precision())
            left_open = found.chosen.get(declared.name, False) | found.unknown.get(declared.name, False)
            assert np.broadcast_to(left_open, differences.shape)[differences].all()
            outcome = "passed where specified"
    return outcome


@pytest.fixture(scope="module")
def outcomes():
    """By test: its operators, and how the reference fared."""
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        tests = collect_testcases(None)
    found = {}
    for test in tests:
        if "_expanded" not in test.name:  # those hold a function's result against its body, rounded otherwise
            try:
                (outcome,) = {_outcome(test, *data) for data in test.data_sets}
            except Exception as error:
                outcome = f"failed: {error!r}"
            found[test.name] = ({node.op_type for node in test.model.graph.node}, outcome)
    return found


def test_the_reference_passes_every_node_test_that_it_claims(outcomes):
    failed = {name: outcome for name, (_, outcome) in outcomes.items() if outcome.startswith("failed")}
    assert not failed


def test_the_claimed_operators_have_tests_that_pass_and_few_that_are_declined(outcomes):
    passed = {op for ops, outcome in outcomes.values() if outcome == "passed" for op in ops}
    counts = Counter(outcome for ops, outcome in outcomes.values() if ops <= KERNELS.keys())
    print(f"{len(KERNELS)} operators claimed, {len(passed)} with a node test: {dict(counts)}")
    assert len(passed) >= 170
    assert counts["unclaimed"] <= 0.02 * counts.total()
    assert {op for ops, _ in outcomes.values() for op in ops} & KERNELS.keys() == passed
