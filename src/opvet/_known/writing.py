"""Append a run's new findings to a known-failure file, and leave what it holds as it is."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from .._custom import is_kernel
from .._diagnose.finding import Finding, Releases, Stage
from .._diagnose.identity import identify
from .._diagnose.matching import meets
from .._diagnose.patterns import UNKNOWN
from .._errors import UsageError
from .._judge import Outcome
from .._program import GRADIENT, Program, Recipe, store
from .._program.facts import Call, Fact
from .._program.trigger import Condition, Trigger
from .._report.atomic import replace_file
from .._report.listing import role_names
from .._report.target import Target
from .._report.text import counted, printable
from . import phrases, reach, reading
from .entry import Entry

_HEAD = f"""# Known failures, for opvet's --known. What fails outside their triggers still fails a run.
format = {reading.FORMAT}
"""
_MOST_NODES = 64
_LITERAL_ELEMENTS = 64
_LONGEST_CASE = 20_000  # characters


def add_entries(
    path: Path,
    findings: Sequence[Finding],
    cases: Sequence[tuple[Program, Outcome]],
    target: Target,
    on_host: bool,
) -> list[str]:
    """Add entries for these findings, and for the faulty `cases` outside their triggers. Gives notes.

    Raises OSError, or UsageError if the file is no known-failure file.
    """
    text, encoding = reading.read_text(path) if path.exists() else (_HEAD, "utf-8")
    names = [entry.name for entry in reading.parse(text, path)]
    blocks: list[str] = []
    entries: list[Entry] = []

    def write(finding: Finding, ways: Sequence[Trigger]) -> None:
        block = _block(replace(finding, id=reading.unused(finding.id, names)), ways, target)
        with contextlib.suppress(UsageError):  # its cases are then covered call by call, or not at all
            entry = reading.parse(block, path)[0].bound()
            if meets(entry.trigger, finding.program, through_leaves=True):
                blocks.append(block)
                entries.append(entry)
                names.append(entry.name)

    def uncovered(program: Program, outcome: Outcome, stage: Stage = Stage.RUNTIME) -> bool:
        return not any(
            each.stage is stage and each.expects(outcome) and reach.may_be_met(each.trigger, program, on_host)
            for each in entries
        )

    of_model = [finding for finding in findings if finding.origin is not None]
    findings = [finding for finding in findings if finding.origin is None]
    for finding in of_model:  # its id names it, so any call of its operators may be covered
        write(replace(finding, trigger=None), [Trigger((finding.program.ops,))])
    for finding in findings:
        if finding.trigger:
            write(finding, finding.trigger.ways)
    diagnosed = len(entries)
    groups: dict[str, list[tuple[Program, Outcome]]] = {}
    for program, outcome in (*((x.program, x.outcome) for x in findings if x.stage is Stage.RUNTIME), *cases):
        if 0 < len(program.nodes) <= _MOST_NODES and uncovered(program, outcome):
            groups.setdefault(identify(program, outcome, None), []).append((program, outcome))
    for name, group in groups.items():
        write(Finding(name, *group[0]), [_only(program) for program, _ in group])
    if blocks or not path.exists():
        newline = "\r\n" if "\r\n" in text else "\n"
        added = "".join(f"\n{block}" for block in blocks).replace("\n", newline)
        text += ("" if text.endswith("\n") or not text else newline) + added
        reading.parse(text, path)  # an inline array of entries cannot be added to
        replace_file(path.resolve(), text.encode(encoding))
    notes = [f"Added {counted(len(entries), 'known failure')} to {path}."]
    if len(entries) > diagnosed:
        notes.append(
            f"{len(entries) - diagnosed} of them list single calls, for which no trigger was found in time."
        )
    left = [each.id for each in findings if uncovered(each.program, each.outcome, each.stage)]
    left += [finding.id for finding in of_model if finding.id not in names]
    return [*notes, *([f"No entry could be written for {', '.join(left)}."] if left else [])]


def _block(finding: Finding, ways: Sequence[Trigger], target: Target) -> str:
    ops = [op for op in dict.fromkeys(op for way in ways for op in way.operators) if op != GRADIENT]
    runtime, _, device = target.name.partition(":")
    outcome = finding.outcome
    can_be_stored = finding.stage is Stage.RUNTIME and not is_kernel(ops[0])  # that would need its file
    fields = {
        "id": _string(finding.id),
        "op": _string(ops[0]) if len(ops) == 1 else f"[{', '.join(map(_string, ops))}]",
        "trigger": _lines(list(dict.fromkeys(phrases.spell(way, ops) for way in ways))),
        "backend": finding.origin is None and _string(runtime),
        "device": finding.origin is None and device and _string(device.partition(":")[0]),
        "versions": _versions(finding.releases, target),
        "verdict": _string(outcome.verdict.value),
        "symptom": outcome.symptom and _string(outcome.symptom.value),
        "stage": finding.stage is not Stage.RUNTIME and _string(finding.stage.value),
        "rate": finding.rate < 1 and f"{max(finding.rate, 0.001):.2g}",
        "reason": _string("" if finding.pattern == UNKNOWN else finding.pattern),
        "case": finding.trigger and can_be_stored and _case(finding.program),
    }
    lines = [f"# Seen on {printable(target.releases or target.name)}."]
    if any(way.loose for way in ways):
        lines.append("# This trigger is loose: other faults could hide inside it. Narrow it if you can.")
    lines.append("[[known]]")
    return "\n".join([*lines, *(f"{key} = {text}" for key, text in fields.items() if text), ""])


def _versions(releases: Releases | None, target: Target) -> str:
    """A backend reports "onnxruntime" also where the distribution is "onnxruntime-gpu"."""
    if releases is None or not releases.specifier:
        return ""
    bisected = releases.package.lower().replace("_", "-")
    named = [key for key in target.versions if f"{bisected}-".startswith(f"{key.lower().replace('_', '-')}-")]
    return f"{{ {_string(max(named, key=len))} = {_string(releases.specifier)} }}" if named else ""


def _string(text: str) -> str:
    return '"' + re.sub(r'["\\]', r"\\\g<0>", printable(text)) + '"'


def _lines(texts: Sequence[str]) -> str:
    if len(texts) == 1:
        return _string(texts[0])
    return "[\n" + "".join(f"    {_string(text)},\n" for text in texts) + "]"


def _case(program: Program) -> str:
    """The file is committed and shared, so it gets neither the values nor the names of a user's model."""
    if program.private:
        return ""
    tensors = [tensor for each in (program, *program.earlier) for tensor in each.inputs.values()]
    large = any(isinstance(each.data, Recipe) and each.size > _LITERAL_ELEMENTS for each in tensors)
    text = store.to_text(_nameless(program), recipes_alone=large).replace("'", "\\u0027")
    return f"'{text}'" if len(text) <= _LONGEST_CASE else ""


def _nameless(program: Program) -> Program:
    program = program.renamed(role_names(program))
    nodes = tuple(replace(node, name="") for node in program.nodes)
    return replace(program, nodes=nodes, earlier=tuple(map(_nameless, program.earlier)))


def _only(program: Program) -> Trigger:
    """A trigger for calls of exactly these dtypes, shapes and attributes, whatever their values."""
    return Trigger.of(
        program, [each for step in range(len(program.nodes)) for each in _exactly(program, step)]
    )


def _exactly(program: Program, step: int) -> Iterator[Condition]:
    node = program.nodes[step]
    call = Call(node, program.inputs, program)
    facts = [Fact("option", key) for key in program.options if step == 0]
    for slot, tensor in call.operands.items():
        facts += [Fact("dtype", slot, node=step), Fact("rank", slot, node=step)]
        facts += [Fact("extent", slot, axis, step) for axis in range(len(tensor.shape))]
    named = (key for key, arg in node.args.items() if arg is not None and key not in call.operands)
    for fact in (*facts, *(Fact("attribute", key, node=step) for key in named if key not in call.roles)):
        with contextlib.suppress(LookupError):
            yield Condition(fact, "==", fact.read(call))
