"""What the plan holds, and in which order. No backend runs here."""

import gc
import math
import os
import re
import subprocess
import sys
import weakref
from collections import Counter, defaultdict
from functools import cache
from itertools import count, islice, repeat

import numpy as np
import pytest

from opvet._cases import cover, graphs
from opvet._cases.backoff import Backoff
from opvet._cases.case import CaseKind, Selection, SweepCase
from opvet._cases.families import FAMILIES
from opvet._cases.form import EVERY_DTYPE, Family
from opvet._cases.names import dtypes_named, operators_named
from opvet._cases.schedule import interleave
from opvet._dialects import dialect
from opvet._errors import InvalidProgram, NoReference, UsageError
from opvet._judge import Outcome, Symptom, Verdict
from opvet._program import dtypes
from opvet._program.recipes import OVERFLOWING, value_classes

SOURCE = cover.source("families", FAMILIES)
DIALECTS = ("aten", "onnx")


def programs(number, name="aten", source=SOURCE, seed=0, ops=None, types=None):
    selection = Selection(name, seed, ops and frozenset(ops), types and frozenset(types))
    built = ((case, case.build()) for case in islice(source.cases(selection), number))
    return [(case, program) for case, program in built if program]


def is_valid(program):
    try:
        dialect(program.dialect).evaluate(program)
    except (InvalidProgram, NoReference):
        return False
    return True


@pytest.mark.parametrize("family", FAMILIES, ids=lambda family: family.name)
def test_the_reference_accepts_the_first_cases_of_every_form(family):
    forms = [form for name in DIALECTS for form in family.forms_in(name)]
    assert len(forms) == len(family.forms), "each form is of one dialect"
    everywhere = []
    for form in forms:
        alone = cover.source("one", [Family(family.name, [form])])
        valid = [is_valid(program) for _, program in programs(4, form.dialect, alone)]
        assert sum(valid) >= len(valid) / 2 > 0, f"{form.op} {form.name}"  # they are unusual in many ways
        everywhere += valid
    assert sum(everywhere) >= 0.85 * len(everywhere)


@pytest.mark.parametrize("name", DIALECTS)
def test_the_reference_accepts_nearly_all_graphs(name):
    cases = programs(400, name, graphs.source(around=False))
    assert all(len(program.nodes) > 1 and case.kind is CaseKind.GRAPH for case, program in cases)
    assert sum(is_valid(program) for _, program in cases) > 0.95 * len(cases)


@pytest.mark.parametrize("name", DIALECTS)
def test_every_operator_comes_early(name):
    operators = set(SOURCE.operators(name))
    early = islice(SOURCE.cases(Selection(name)), 2 * len(operators))
    assert {op for case in early for op in case.ops} >= operators


def test_another_process_with_another_hash_seed_plans_the_same_cases():
    script = """
import hashlib, itertools, sys
from opvet._cases import cover, graphs
from opvet._cases.case import Selection
from opvet._cases.families import FAMILIES
digest = hashlib.sha256()
for source in (cover.source("", FAMILIES), graphs.source(False)):
    for case in itertools.islice(source.cases(Selection("onnx", int(sys.argv[1]))), 500):
        digest.update(repr((case.ops, case.dtype, case.kind, case.label)).encode())
        if case.label.startswith("after") and " in " not in case.label and (program := case.build()):
            digest.update(repr((program.nodes, program.inputs)).encode())
print(digest.hexdigest())
"""

    def start(seed, hash_seed):
        environment = {**os.environ, "PYTHONHASHSEED": hash_seed}
        return subprocess.Popen([sys.executable, "-c", script, seed], env=environment, stdout=subprocess.PIPE)

    first, again, other = (
        run.communicate()[0] for run in [start("0", "1"), start("0", "2"), start("1", "1")]
    )
    assert first and first == again != other


def test_a_case_that_was_run_leaves_no_values_in_the_plan():
    cases = SOURCE.cases(Selection("aten", 0, frozenset({"aten.relu"})))
    built = filter(None, (case.build() for case in islice(cases, 200)))
    tensors = (tensor for program in built for tensor in program.inputs.values())
    arrays = [weakref.ref(tensor.values) for tensor in tensors if tensor.values is not tensor.data]
    gc.collect()
    assert len(arrays) > 100
    assert not any(array() is not None for array in arrays)


def test_narrowing_keeps_an_operators_cases_as_they_are():
    def described(cases):
        return {(c.label, c.dtype, p.elements) for c, p in cases if c.ops == ("MatMul",)}

    assert described(programs(1500, "onnx")) < described(programs(600, "onnx", ops={"MatMul"}))


def test_only_the_selected_operators_and_dtypes_are_planned():
    cases = programs(300, "onnx", ops={"Softmax", "Add"}, types={"float16"})
    assert {(program.ops, case.dtype) for case, program in cases} == {
        (("Softmax",), "float16"),
        (("Add",), "float16"),
    }
    chains = programs(300, "onnx", graphs.source(around=False), ops={"Pad", "MaxPool"})
    assert chains and {op for _, program in chains for op in program.ops} == {"Pad", "MaxPool"}


def test_a_selection_without_cases_ends():
    assert programs(10, "onnx", ops={"Softmax"}, types={"bool"}) == []


@cache
def products():
    return programs(400, ops={"aten.bmm"})


def test_each_role_meets_each_limit_beside_extents_that_are_tiny_but_not_all_one():
    seen, others = defaultdict(set), []
    cases = islice(SOURCE.cases(Selection("aten", ops=frozenset({"aten.bmm"}))), 8000)
    # Building a backward case evaluates it, and the cases that aim at one extent are enough here.
    for program in (case.build() for case in cases if re.fullmatch(r"\w+=\d+", case.label)):
        a, b = (program.inputs[name].shape for name in "ab")
        extents = dict(zip(("batch", "m", "k", "n"), (*a, b[-1]), strict=True))
        for role, extent in extents.items():
            seen[role].add(extent)
        if 2**16 + 1 in extents.values():
            others.append(math.prod(extents.values()) // (2**16 + 1))
    limits = {limit + step for limit in (2**10, 2**11, 2**15, 2**16) for step in (-1, 0, 1)}
    tiles = {tile + step for tile in (4, 8, 16, 32, 64, 128, 256) for step in (-1, 0, 1)}
    assert all(extents >= {0, 1} | limits | tiles for extents in seen.values())
    assert 1 < max(others) <= 4


def test_a_family_gets_the_generic_variations():
    kinds = {case.kind for case, _ in products()}
    assert kinds >= {
        CaseKind.LAYOUT,
        CaseKind.OUT,
        CaseKind.BACKWARD,
        CaseKind.STATE,
        CaseKind.VALUES,
        CaseKind.DTYPE,
    }


def test_attributes_come_in_pairs_and_unequal_per_axis():
    defaults = {"stride": 1, "padding": 0, "dilation": 1, "output_padding": 0}
    pairs = set()
    for _, program in programs(500, ops={"aten.conv_transpose2d"}):
        args = program.nodes[0].args
        unequal = [name for name in defaults if len(set(args[name])) > 1]
        pairs |= {(one, other) for one in unequal for other in unequal}
    assert len(pairs) == len(defaults) ** 2


def test_every_cast_pair_is_planned():
    cases = programs(1500, "onnx", ops={"Cast"})
    pairs = {(case.dtype, program.nodes[0].args["to"].name) for case, program in cases}
    assert pairs >= {(one, other) for one in EVERY_DTYPE for other in EVERY_DTYPE if one != other}


def test_no_integer_is_divided_by_zero():
    cases = programs(600, "onnx", ops={"Div", "Mod"}, types={"int32", "uint8", "int8"})
    assert all((program.inputs["b"].values != 0).all() for _, program in cases if program.elements < 9999)


@pytest.mark.parametrize("dtype", [*EVERY_DTYPE, "uint64", "complex64"])
def test_value_classes_fit_any_shape_and_their_squares_stay_finite(dtype):
    for name, recipe in value_classes(dtype).items():
        for shape in ((), (0, 3), (7, 9)):
            values = recipe.build(shape, dtype)
            assert (values.shape, dtypes.name_of(values.dtype)) == (shape, dtype), name
        if dtypes.is_float(dtype) and name not in OVERFLOWING:
            wide = np.abs(dtypes.widen(values))
            assert wide[np.isfinite(wide)].max() ** 2 < dtypes.float_format(dtype).largest, name


def test_streams_get_their_shares_and_a_costly_item_waits():
    shares = Counter(islice(interleave([(3, repeat("a")), (1, repeat("b"))]), 400))
    assert shares == {"a": 300, "b": 100}
    merged = interleave([(1, repeat(1)), (1, repeat(100))], cost=lambda cost: cost)
    assert list(islice(merged, 101)).count(100) == 1
    assert list(islice(interleave([(1, iter(())), (1, count())]), 3)) == [0, 1, 2]


def test_names_select_families_and_operators_in_any_spelling():
    ops, foreign = operators_named(["conv", "aten::mm.default", "Softmax", "Gemm"], "aten", [SOURCE])
    assert {"aten.conv3d", "aten.mm", "aten.softmax"} <= ops
    assert "aten.log_softmax" not in ops
    assert foreign == ["Gemm"]
    assert dtypes_named(["half", "torch.bfloat16"]) == {"float16", "bfloat16"}


@pytest.mark.parametrize(
    ("names", "message"),
    [(["Sofmax"], "Did you mean (softmax|Softmax)"), (["aten.mm"], "runs ONNX operators")],
)
def test_names_that_select_nothing_are_refused(names, message):
    with pytest.raises(UsageError, match=f"(?i){message}"):
        operators_named(names, "onnx", [SOURCE])


def test_what_is_refused_is_tried_ever_less_often_until_it_runs():
    backoff = Backoff()
    half, single = (
        SweepCase(("Conv",), dtype, CaseKind.PLAIN, lambda: None) for dtype in ("float16", "float32")
    )
    tried = 0
    for _ in range(300):
        if not backoff.skips(half):
            tried += 1
            backoff.note(half, Outcome(Verdict.UNSUPPORTED))
    assert 8 < tried < 20
    assert not backoff.skips(single)
    backoff.note(half, Outcome(Verdict.OK))
    assert not backoff.skips(half)
    backoff.note(single, Outcome(Verdict.CRASH, "", Symptom.DIED))
    assert backoff.skips(single)
