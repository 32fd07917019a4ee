"""What the user can do next, with commands that can be copied."""

from __future__ import annotations

import math
import os
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import PurePath

from .._backends.ssh.command import repro_command
from .record import FindingRecord, Report, RunState
from .text import counted, flags

_KEEP_WIDE = "compute the nodes that are named, and those that read their results, in float32."


@dataclass(frozen=True)
class Advice:
    """A sentence, and the command that it leads up to. Both may hold anyone's text."""

    words: str
    command: str = ""


def next_steps(report: Report) -> list[Advice]:
    """The advice for a whole run, the most useful first."""
    new = [finding for finding in report.findings if not finding.known]
    failing = list(filter(report._fails_on, new))
    steps = []
    if failing and report._ruling is None:  # a command with a ruling has looked for remedies itself
        steps += [*_switch(report, failing), *_workarounds(report, failing)]
    elif report._ruling is None and (lossy := [each for each in new if each.stage == "precision"]):
        steps += _workarounds(report, lossy)
    if first := next((finding for finding in new if finding.repro), None):
        beside = "pytest_case.py" if "kernels" in report.details else "issue.md"
        use = "a test to paste" if "kernels" in report.details else "a bug report to send"
        words = f"To see a fault without opvet, run its repro. The {beside} beside it is {use}:"
        words = "To see the loss without opvet, run its repro:" if first.stage == "precision" else words
        steps.append(Advice(words, _running(report, first)))
    if (report.details.get("model", {}).get("precision") or {}).get("avoided") and not report._ruling:
        steps.append(Advice(f"Before you move the model to another backend, {_KEEP_WIDE}"))
    steps += _completing(report)
    if report.exit_status == 0 and not steps:
        steps = [_after_a_pass(report)]
    steps += _with_more_time(report)
    return steps or [Advice("The lines above say what stood in the way. Put that right, and run it again.")]


def remedies(finding: FindingRecord, report: Report) -> list[Advice]:
    """The advice for one finding: the remedies that this run proved, or else the commands that seek one."""
    proved = [
        Advice(f"A guard on `{guard['op']}`: {guard['remedy']}. It passed {guard['cases']:,} cases.")
        for guard in report.details.get("guards", ())
        if guard["finding"] == finding.id
    ] + [
        Advice(f"Rewritten in the repaired model: {rewrite['remedy']}. It passed {rewrite['cases']:,} cases.")
        for rewrite in report.details.get("repair", {}).get("rewrites", ())
        if rewrite["finding"] == finding.id
    ]
    proved += [
        Advice(f"Rewritten in the repaired model: {rewrite['remedy']}.")
        for rewrite in report.details.get("repair", {}).get("export", ())
        if rewrite["finding"] == finding.id
    ]
    switch = _switch(report, [finding])
    if finding.stage == "precision" and (kept := report.details.get("repair", {}).get("precision")):
        proved.append(Advice(f"The repaired model keeps {len(kept['nodes']):,} of its nodes in float32."))
    if report.details.keys() & {"guards", "repair"}:
        return [*proved, *switch] or [Advice("None was found.")]
    return [*switch, *_workarounds(report, [finding])]


def _switch(report: Report, findings: Sequence[FindingRecord]) -> list[Advice]:
    """Only for one finding, since two may need different values of the same option."""
    if (cured := next((finding for finding in findings if finding.switch), None)) is None:
        return []
    if "kernels" in report.details:
        return [Advice(f"An option of PyTorch avoids {cured.id}: {flags(cured.switch)}")]
    words = f"An option of the runtime avoids {cured.id}. To confirm that:"
    model = _model_arguments(report)
    subject = ["verify", *model] if model else ["replay", os.fspath(report.folder / cured.folder)]
    return [Advice(words, _command(report, subject, {**report.options, **cured.switch}))]


def _workarounds(report: Report, findings: Sequence[FindingRecord]) -> list[Advice]:
    if "kernels" in report.details:
        return [
            Advice("Fix the kernel. If it need not handle such calls, raise on them or define `accepts`.")
        ]
    found = []
    if all(finding.stage == "precision" for finding in findings):
        return [] if any(finding.switch for finding in findings) else [_keeping_wide(report)]
    if all(finding.needs_earlier_calls for finding in findings):
        found.append(
            Advice("It shows only after earlier calls, which no rewrite of a model is known to cure.")
        )
    elif report.details.get("model", {}).get("repairable"):
        model, *rest = _model_arguments(report)
        command = _command(report, ["repair", model, "-o", f"fixed{PurePath(model).suffix}", *rest])
        found.append(
            Advice("To get a model that is right on this backend, rewrite the faulty nodes:", command)
        )
    if report.backend.partition(":")[0] == "torch":
        words = (
            "To work around it in a PyTorch program, write guards, and add `import guards` to the program:"
        )
        run = [os.fspath(report.folder), *_host(report)]
        found.append(Advice(words, shlex.join(["opvet", "guard", *run, "-o", "guards.py"])))
    words = "To work around it in an .onnx or .pt2 model, rewrite the faulty nodes:"
    return found or [Advice(words, _command(report, ["repair", "MODEL", "-o", "FIXED"]))]


def _keeping_wide(report: Report) -> Advice:
    if not report.details.get("model", {}).get("repairable"):
        return Advice(
            f"To win the accuracy back, {_KEEP_WIDE} `opvet repair` does it in an .onnx or .pt2 file."
        )
    model, *rest = _model_arguments(report)
    command = _command(report, ["repair", model, "-o", f"fixed{PurePath(model).suffix}", *rest])
    return Advice("To win the accuracy back, keep the fewest nodes in float32:", command)


def _completing(report: Report) -> list[Advice]:
    """How to check what this run left unchecked."""
    model, coverage = _model_arguments(report), report.details.get("coverage")
    if (
        coverage
        and "merged" not in report.details
        and report.state not in (RunState.FINISHED, RunState.FAILED)
    ):
        bare = sum(not (each.trigger or each.known) for each in report.findings)
        if report.incomplete or coverage["not_reached"] or bare:
            lacks = f"The run ended before {counted(bare, 'finding')} had a trigger. " if bare else ""
            command = f"opvet sweep --resume --out {_quoted(report.folder)}"
            return [Advice(f"{lacks}To carry on from here:", command)]
    elif report.incomplete and report.state == RunState.OUT_OF_TIME:
        longer = ["--time", str(max(60 * math.ceil(report.seconds / 15), 60))]
        if model:
            command = _command(report, ["verify", *model, *longer])
            return [Advice("To finish the check, give it more time:", command)]
        return [Advice(f"To finish, run it again with more time, such as {' '.join(longer)}.")]
    gaps = [gap for gap in report.details.get("model", {}).get("unchecked") or () if not gap["excuse"]]
    if not (gaps and all(gap["op"] for gap in gaps)):
        return []
    allow = ["--allow-unchecked", ",".join(dict.fromkeys(gap["op"] for gap in gaps))]
    words = "If you trust the operators that could not be checked, let the run pass without them:"
    return [Advice(words, _command(report, ["verify", *model, *allow]) if model else shlex.join(allow))]


def _with_more_time(report: Report) -> list[Advice]:
    """What a run left out to end in its time, although its exit status does not depend on that."""
    gains = report.details.get("more_time")
    if not gains or (report.incomplete and report.state != RunState.FINISHED):
        return []
    words, model = f"More time would buy {'; '.join(gains)}.", _model_arguments(report)
    longer = ["--time", str(max(60 * math.ceil(report.seconds / 15), 600))]
    if model:
        return [Advice(f"{words} For that:", _command(report, ["verify", *model, *longer]))]
    return [Advice(f"{words} For that, add {' '.join(longer)}.")]


def _after_a_pass(report: Report) -> Advice:
    model = _model_arguments(report)
    if model and "--inputs" not in model:
        words = "If you have seen wrong outputs, check again with the inputs that gave them:"
        return Advice(words, _command(report, ["verify", *model, "--inputs", "inputs.npz"]))
    if "coverage" in report.details:
        words = "A sweep cannot try every shape. To check a model of your own on this backend:"
        return Advice(words, _command(report, ["verify", "MODEL"]))
    return Advice(f"Nothing needs to be done{', unless a note above says so' if report.notes else ''}.")


def _model_arguments(report: Report) -> list[str]:
    """The model's file and the options that chose its inputs. Empty unless `verify` was given a file."""
    return list(report.details.get("model", {}).get("arguments", ()))


def _command(report: Report, words: Sequence[str], options: dict[str, str] | None = None) -> str:
    """An opvet command with this run's backend and settings."""
    python = ["--python", report._python] if report._python else []
    operators = [word for file in report._operators for word in ("--operators", os.fspath(file))]
    seed = ["--seed", str(report.seed)] if report.seed else []
    strict = ["--strict"] if report.strict else []
    start = shlex.join(
        ["opvet", *words, "-b", report.backend, *_host(report), *python, *operators, *seed, *strict]
    )
    return f"{start} {flags(options or report.options, report.preloads)}".rstrip()


def _host(report: Report) -> list[str]:
    return ["--ssh", report.ssh] if report.ssh else []


def _running(report: Report, finding: FindingRecord) -> str:
    """The command that runs a repro on the machine that has the fault."""
    script = report.folder / finding.repro
    if not (report.ssh and finding.stage == "runtime"):
        return f"python {_quoted(script)}"
    # With a full path, scp takes no colon in it for a host's.
    return repro_command(os.path.abspath(script.parent), report.ssh, report._python)


def _quoted(path: PurePath) -> str:
    return shlex.quote(os.fspath(path))
