"""Sweeps on real runtimes, with and without planted faults."""

import json
import subprocess
import sys
from itertools import islice

import planted
import pytest

import opvet
from opvet._backends import BackendSpec, Worker
from opvet._backends.check import Checker
from opvet._cases import cover
from opvet._cases.case import Selection
from opvet._cases.families import FAMILIES
from opvet._judge import Verdict

OPVET = [sys.executable, "-m", "opvet", "sweep"]


def wrong(report):
    return [finding for finding in report.findings if finding.verdict in ("wrong", "crash")]


@pytest.mark.slow
def test_two_faults_of_one_operator_give_one_finding_each(tmp_path):
    def triggers(*names):
        faults = planted.preload(tmp_path, *names)
        report = opvet.sweep(
            ops="Conv", dtypes="float32", cases=250, preload=faults, out=tmp_path / faults.stem
        )
        assert report.checked_ops == ("Conv",)
        return report, [finding.trigger for finding in wrong(report)]

    report, found = triggers("ort_conv_channels_wrap", "ort_conv_unequal_padding")
    _, stock = triggers()
    for words in ("out_channels >= 65537", "pads is unequal"):
        assert sum(words in trigger for trigger in found) == 1
        assert not any(words in trigger for trigger in stock)
    assert report.exit_status == 1
    assert sum(report.counts.values()) == 250 and not report.details["coverage"]["skipped"]


def test_the_families_meet_every_founding_fault_of_these_operators_and_accuse_no_stock_kernel(tmp_path):
    faults = {
        "aten.softmax": ("softmax_idle_worker", 20),
        "aten.conv1d": ("conv_channels_wrap", 150),
        "aten.conv_transpose2d": ("conv_transpose_shifted", 20),
        "aten.to": ("cast_through_float", 200),
        "aten.mul": ("mixed_dtype_bits", 40),
    }

    def accused(*names):
        spec = BackendSpec.parse("torch:cpu", preloads=[planted.preload(tmp_path, *names)])
        with Checker(Worker(spec)) as checker:
            for op, (_, count) in faults.items():
                cases = cover.source("families", FAMILIES).cases(Selection("aten", ops=frozenset({op})))
                programs = filter(None, (case.build() for case in islice(cases, count)))
                outcomes = (checker.check_all([program])[0] for program in programs)
                if any(outcome and outcome.verdict is Verdict.WRONG for outcome in outcomes):
                    yield op

    assert list(accused(*(name for name, _ in faults.values()))) == list(faults)
    assert list(accused()) == []


def test_workers_share_one_plan_and_coverage_adds_up(tmp_path):
    report = opvet.sweep(ops="softmax", cases=150, jobs=2, out=tmp_path)
    assert sum(report.counts.values()) == 150
    coverage = json.loads((tmp_path / "report.json").read_text())["coverage"]
    assert coverage["judged"]["Softmax"]["values"] > 0
    judged = sum(cases for kinds in coverage["judged"].values() for cases in kinds.values())
    assert judged == 150 - report.counts["unsupported"] - report.counts["undecided"]
    pairs = coverage["pairs"]
    assert pairs.keys() - {"Graph"} == coverage["judged"].keys()  # the short graphs are counted together
    assert 0 < pairs["Softmax"]["met"] < pairs["Softmax"]["of"]
    met = sum(each["met"] for each in pairs.values())
    assert any(line.startswith(f"{met:,} pairs of conditions") for line in report.summary)


def test_a_short_run_names_what_it_did_not_reach(tmp_path):
    report = opvet.sweep(ops="elementwise", cases=5, out=tmp_path)
    assert "Acosh" in report.details["coverage"]["not_reached"]
    assert any("operators, not reached before the run ended: " in line for line in report.summary)


def test_a_backend_that_declines_everything_passes_nothing(tmp_path):
    faults = planted.preload(tmp_path, "ort_declines_everything")
    report = opvet.sweep(ops="Relu", cases=30, preload=faults, out=tmp_path / "run")
    assert report.exit_status == 3
    assert report.details["coverage"]["never_judged"] == ["Relu"]


def test_list_prints_the_cases_and_runs_none(tmp_path):
    arguments = ["--ops", "conv,aten.mm,Softmax", "--dtypes", "half", "--cases", "40", "--list"]
    done = subprocess.run([*OPVET, *arguments], cwd=tmp_path, capture_output=True, text=True, check=True)
    lines = [line.split() for line in done.stdout.splitlines()]
    assert len(lines) == 40
    assert {line[0] for line in lines} == {"Conv", "ConvTranspose", "Softmax"}
    assert all("float16" in line for line in lines)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ops": "Sofmax"}, "(?i)Did you mean Softmax"),
        ({"dtypes": "flaot16"}, "Did you mean float16"),
        ({"cases": 0}, "checks nothing"),
        ({"ops": "Not", "dtypes": "float16"}, "Widen --ops or --dtypes"),
    ],
)
def test_a_request_for_nothing_is_refused_and_leaves_no_folder(tmp_path, options, message):
    with pytest.raises(opvet.UsageError, match=message):
        opvet.sweep(out=tmp_path / "run", **options)
    assert not (tmp_path / "run").exists()
