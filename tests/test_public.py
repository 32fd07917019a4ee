"""What is public stays so: add to these lists, and change nothing that is in them."""

import dataclasses
import inspect
import re

import pytest

import opvet
from opvet import guard
from opvet._pytest import pytest_addoption
from opvet._pytest.cases import OpvetCase

BACKEND = "backend=None, python=None, ssh=None, preload=(), options=None, strict=False, out=None, time=None"
KNOWN = "known=None, write_known=None"
SIGNATURES = {
    opvet.verify: f"model, inputs=None, *, source=None, {BACKEND}, seed=0, jobs=1, dims=None, "
    f"more_inputs=(), {KNOWN}, "
    "allow_unchecked=(), gradients=False, min_cosine=None",
    opvet.sweep: "*, backend=None, ops=(), dtypes=(), like=None, giant=False, cases=None, shard=None, "
    "resume=False, ray=None, python=None, ssh=None, preload=(), options=None, strict=False, out=None, "
    f"time=None, seed=0, jobs=1, {KNOWN}",
    opvet.sweep_kernel: "kernel, reference=None, inputs=None, *, accepts=None, only=None, cases=None, "
    f"{BACKEND}, seed=0, jobs=1, {KNOWN}",
    opvet.replay: f"finding, *, {BACKEND}, {KNOWN}",
    opvet.watch: "*, backend='torch', every=None, preload=(), options=None, strict=False, out=None, "
    "time=None, seed=0, known=None",
    opvet.assert_matches: "function, reference, args=(), kwargs=None, *, tf32=False, strict=False",
    opvet.register_operator: "name, reference, *, domain=None",
    guard.Guard: "name, op, device, when, remedy, probe=None, package='torch', since=None, fixed_in=None, "
    "source='', confirmed_on=''",
    guard.Status: "name, state, reason, hits",
    guard.install: "*guards",
    guard.remove: "*names",
    guard.status: "",
    guard.remedies.combine: "first, second",
}
NAMES = {
    opvet: """FindingRecord Report UsageError __version__ assert_matches register_operator replay sweep verify
        watch sweep_kernel""",
    guard: "CATALOGUE Guard Status install remedies remove status",
    guard.remedies: """as_matrix_product cast_in_steps combine contiguous copy_operands decompose on_cpu
        out_of_place pad_explicitly pad_to_multiple promote split split_sum subtract_maximum through_out
        untranspose widen widen_to_float64 wrap_indices""",
}
ATTRIBUTES = {
    opvet.Report: """folder command backend versions environment options preloads precision counts checked_ops
        not_checked findings summary notes seed strict seconds state incomplete details known
        exit_status ok shortfall errors ssh""",
    opvet.FindingRecord: """id verdict stage source ops nodes trigger pattern elements folder repro
        symptom reason case expected actual neighbour switch control rate cases shrunk reaches_output
        needs_earlier_calls private notes known also_in cause variants link""",
    type(opvet.watch()): "report",
    OpvetCase: "check",
}
WORKER = "-b --backend --python --ssh --preload --option"
RUN = f"{WORKER} --operators --strict --out --time --seed --jobs --junit --markdown"
JUDGED_RUN = f"{RUN} --known --write-known"
FLAGS = {
    "verify": f"{JUDGED_RUN} --inputs --dim --input-dim --fill0 --fill1 --fp16 --bf16 --int8 "
    "--gradients --allow-unchecked --source --min-cosine",
    "sweep": f"{JUDGED_RUN} --ops --dtypes --like --giant --cases --list --shard --resume --ray",
    "kernel": f"{JUDGED_RUN} --source --cases",
    "replay": JUDGED_RUN,
    "repair": f"{RUN} -o --output --inputs --dim --allow-unchecked --source --min-cosine",
    "guard": f"{RUN} -o --output",
    "watch": f"{JUDGED_RUN} --every",
    "diff": "--operators --strict --markdown",
    "merge": JUDGED_RUN,
    "bisect": f"{RUN} --package --releases",
    "backends": f"{WORKER} --check",
}


def name_of(public):
    return public.__name__


def shown(names):
    return {name for name in names if name[0].isalpha()}


@pytest.mark.parametrize("module", NAMES, ids=name_of)
def test_a_module_shows_these_names_and_no_others(module):
    assert set(module.__all__) == set(NAMES[module].split())
    assert shown(vars(module)) - {"guard"} == shown(module.__all__)


@pytest.mark.parametrize("function", SIGNATURES, ids=name_of)
def test_a_function_takes_these_arguments(function):
    parameters = inspect.signature(function).parameters.values()
    bare = inspect.Signature([parameter.replace(annotation=parameter.empty) for parameter in parameters])
    assert str(bare) == f"({SIGNATURES[function]})"


@pytest.mark.parametrize("kind", ATTRIBUTES, ids=name_of)
def test_a_class_has_these_attributes(kind):
    fields = dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ()
    assert shown([*dir(kind), *(field.name for field in fields)]) == set(ATTRIBUTES[kind].split())


def test_the_commands_take_these_flags(command):
    def listed(*words, under):
        section = command(*words, "--help")[1].partition(f"\n{under}:\n")[2].partition("\n\n")[0]
        return set(" ".join(re.findall(r"(?m)^  ((?:-\w, )?\S+)", section)).replace(",", "").split())

    found = {name: listed(name, under="Options") for name in listed(under="Commands")}
    assert found == {name: {*flags.split(), "-h", "--help"} for name, flags in FLAGS.items()}


def test_the_plug_in_takes_these_flags():
    parser = pytest.Parser(_ispytest=True)
    pytest_addoption(parser)
    flags = {name for option in parser.getgroup("opvet").options for name in option.names()}
    names = ("backend", "python", "ssh", "preload", "option", "strict", "known", "out")
    assert flags == {f"--opvet-{name}" for name in names}
