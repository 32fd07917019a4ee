import contextlib
import functools
import itertools
import math
import time

import planted
import pytest
import torch

import opvet
from opvet._backends import BackendSpec
from opvet._cases import borrowed
from opvet._cases.borrowed import cache, like, rounds
from opvet._cases.borrowed.sample import BorrowedSample
from opvet._cases.case import CaseKind, Selection
from opvet._commands.guard import guard
from opvet._dialects.aten.record import record
from opvet._program import store
from opvet._report.saved import load_saved
from opvet._session.session import Settings


def everything(one):
    """The samples, once the child has written them."""
    found = []
    for part in one.parts():
        found += part or ()
        if part is None:
            time.sleep(0.05)
    one.close()
    return found


@pytest.fixture
def collecting(tmp_path, monkeypatch):
    """An empty cache, and a child whose collector is quick. Gives the file that holds that collector."""
    monkeypatch.setenv("OPVET_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setitem(cache.PARTS, "onnx", 2)
    monkeypatch.setattr(cache, "collector", lambda dialect: "quick")
    (tmp_path / "quick.py").write_text(
        "from opvet._program import Node, Program, Ref, Tensor\n"
        "from opvet._cases.borrowed.sample import BorrowedSample\n"
        "def collect(part, parts):\n"
        "    node = Node(['Relu', 'Neg'][part], {'X': Ref('x')}, ('y',))\n"
        "    program = Program('onnx', {'x': Tensor.of([1.5])}, (node,), ('y',), {'': 20})\n"
        "    yield BorrowedSample.of(program, ())\n"
    )
    return tmp_path / "quick.py"


def test_a_damaged_part_is_collected_again_and_a_sound_one_is_not(collecting, tmp_path):
    assert [sample.op for sample in everything(cache.SampleCache("onnx"))] == ["Relu", "Neg"]
    first, second = sorted((tmp_path / "cache").glob("*/part-*"))
    written = second.stat().st_mtime_ns
    first.write_bytes(first.read_bytes()[:-9])
    assert [sample.program.ops for sample in everything(cache.SampleCache("onnx"))] == [("Relu",), ("Neg",)]
    assert second.stat().st_mtime_ns == written


def test_a_cache_that_cannot_be_written_costs_no_sample(collecting, tmp_path):
    (tmp_path / "cache").write_text("a file is in the way")
    assert len(everything(cache.SampleCache("onnx"))) == 2


def test_a_part_that_kills_the_child_is_reported_and_the_next_still_comes(collecting):
    collecting.write_text(collecting.read_text() + "    part or __import__('os').abort()\n")
    one = cache.SampleCache("onnx")
    assert [sample.op for sample in everything(one)] == ["Neg"]
    assert "fewer operators were checked" in one.problems[0]


@pytest.mark.parametrize(("dialect", "least"), [("aten", 500), ("onnx", 150)])
def test_the_installed_samples_span_the_operator_set(dialect, least):
    assert len({sample.op for sample in borrowed.samples(dialect, math.inf)}) >= least


def texts(cases, count):
    built = (case.build() for case in cases if case.ops)
    return [program and store.to_text(program) for program in itertools.islice(built, count)]


def test_cases_follow_from_the_seed_however_late_the_samples_come():
    parts = [
        [BorrowedSample.of(record(op, [torch.ones(3, 4)]).program, ["float16"])]
        for op in (torch.exp, torch.tril)
    ]
    prompt = texts(rounds.cases(Selection("aten", 1), parts, "test"), 30)
    assert prompt == texts(
        rounds.cases(Selection("aten", 1), [None, parts[0], None, None, parts[1]], "test"), 30
    )
    assert prompt != texts(rounds.cases(Selection("aten", 2), parts, "test"), 30)


def test_cases_keep_to_the_dtypes_asked_for_and_reach_every_kind():
    sample = BorrowedSample.of(record(torch.exp, [torch.ones(3, 4)]).program, ["float16", "int8"])
    selection = Selection("aten", dtypes=frozenset({"float16"}))
    cases = list(itertools.islice(rounds.cases(selection, [[sample]], "test"), 120))
    assert {CaseKind.EXTENT, CaseKind.LAYOUT, CaseKind.VALUES, CaseKind.BACKWARD, CaseKind.OUT} <= {
        case.kind for case in cases
    }
    built = filter(None, (case.build() for case in cases if case.kind is not CaseKind.EXTENT))
    assert {next(iter(program.inputs.values())).dtype for program in built} == {"float16"}


def test_a_model_gives_each_distinct_call_once_and_a_small_one_like_it():
    weight = torch.ones(512, 512)
    model = record(lambda x: (x @ weight).relu() @ weight, [torch.ones(4, 512)], private=True).program
    products = [sample.program for sample in like.samples_of(model) if sample.op == "aten.matmul"]
    assert [program.elements < 20_000 for program in products] == [False, True]
    assert not any(tensor.private for tensor in products[1].inputs.values())


@pytest.mark.slow
def test_like_finds_a_fault_beside_the_calls_that_a_model_makes(tmp_path):
    model = tmp_path / "model.py"
    model.write_text(
        "import torch\nmodel = lambda x: (x > x.flip(0)).float()\ninputs = (torch.randn(3, 8),)\n"
    )
    preload = planted.preload(tmp_path, "compare_last_texel")  # right at this model's width
    report = opvet.sweep(like=model, ops="aten.gt", cases=20, preload=preload, out=tmp_path / "run")
    assert set(report.checked_ops) <= {"aten.gt", "aten.gt_"}
    assert {finding.verdict for finding in report.findings} == {"wrong"}


@pytest.mark.slow
def test_a_sweep_that_only_waited_for_samples_says_so_and_gives_no_guards(collecting, tmp_path, monkeypatch):
    collecting.write_text("import time; time.sleep(60)")
    monkeypatch.setattr(borrowed, "_cache_of", functools.cache(cache.SampleCache))
    with contextlib.closing(borrowed._cache_of("onnx")):
        report = opvet.sweep(backend="onnxruntime", ops=["Det"], time=8, out=tmp_path / "run")
    assert report.exit_status == 3 and "samples were collected" in " ".join(report.notes)
    settings = Settings(BackendSpec("torch"), out=tmp_path / "guarding")
    assert guard(load_saved(report.folder), tmp_path / "guards.py", settings).exit_status == 3
    assert not (tmp_path / "guards.py").exists()
