"""A finding as labelled lines, for the terminal, the page, JUnit XML, Markdown and pytest."""

from __future__ import annotations

from collections.abc import Sequence

from .._custom import is_kernel
from .overview import capped
from .record import FindingRecord, Report
from .text import first_few, flags

PRIVATE = "The case still holds values from your model or inputs. Look at its files before you share them."
NO_TRIGGER = "not known: the diagnosis did not get that far"
_MOST_NODES, _MOST_OPERATORS = 5, 12
_SYMPTOMS = {
    "values": "gives wrong values",
    "shape": "gives a result of the wrong shape",
    "dtype": "gives a result of the wrong dtype",
    "input changed": "changes its input",
    "stray write": "writes outside its tensors",
    "result changed": "overwrites the results of an earlier call",
    "aliasing": "gives a result in the wrong memory",
    "threw": "is accepted and then throws",
    "died": "kills the process",
    "hung": "hangs",
}
_STAGES = {
    "runtime": "runtime: the backend does not compute what the graph says",
    "export": "export: the graph means something else than its source",
    "precision": "precision: the model's own dtypes cannot hold what it computes",
}
_EFFECTS = {
    True: "the model's output is off because of it",
    False: "the model's output does not show it on these inputs",
    None: "",
}


def headline(finding: FindingRecord) -> str:
    """Such as "Pad + MaxPool gives wrong values"."""
    symptom = "loses precision" if finding.verdict == "imprecise" else _SYMPTOMS.get(finding.symptom, "fails")
    symptom = "spoils the outputs in its narrow type" if finding.stage == "precision" else symptom
    subject = finding._subject
    if finding.stage == "export":
        subject = f"{subject}, as exported,"
        symptom = "does not run where its source does" if finding.symptom == "threw" else symptom
    return f"{subject if subject.startswith(finding.ops) else subject.capitalize()} {symptom}"


def facts(finding: FindingRecord) -> dict[str, list[str]]:
    """What diagnosis has learnt beside the case and its results, by label."""
    return _present(
        {
            "Stage": "" if any(map(is_kernel, finding.ops)) else _STAGES[finding.stage],
            "Source": capped(list(finding.source), "source"),
            "Trigger": finding.trigger or NO_TRIGGER,
            "Also in": first_few(finding.also_in, _MOST_OPERATORS),
            "Cause": finding.cause,
            "Evidence": finding.neighbour.split(". "),
            "Dtype": finding.control,
            "Pattern": finding.pattern,
            "Cured by": flags(finding.switch),
            "Flaky": f"fails in {finding.rate:.0%} of runs" if finding.rate < 1 else "",
            "Effect": _EFFECTS[finding.reaches_output],
            "Variants": capped(list(map(_variant, finding.variants)), "variants"),
        }
    )


def description(finding: FindingRecord, report: Report) -> dict[str, list[str]]:
    """All that is known, by label. It may hold anyone's text."""
    # A layer of a Sequential is called 2, which would read as a count.
    nodes = [f"'{name}'" if name.isdigit() else name for name in finding.nodes]
    return _present(
        {
            "Nodes": first_few(nodes, _MOST_NODES),
            "Case": finding.case,
            "Result": finding.reason,
            "Expected": finding.expected,
            "Got": finding.actual,
            **facts(finding),
            "Note": [*finding.notes, PRIVATE if finding.private else ""],
            "Repro": finding.repro and str(report.folder / finding.repro),
        }
    )


def description_lines(finding: FindingRecord, report: Report) -> list[str]:
    """The same as plain text, with the labels in a column."""
    labelled = description(finding, report).items()
    return [f"{'' if at else label:<11}{text}" for label, texts in labelled for at, text in enumerate(texts)]


def _variant(variant: FindingRecord) -> str:
    when = f": {variant.trigger}" if variant.trigger else ""
    return f"{variant._subject}{when} ({variant.id}; {variant.link})"


def _present(labelled: dict[str, str | Sequence[str]]) -> dict[str, list[str]]:
    listed = {label: [texts] if isinstance(texts, str) else texts for label, texts in labelled.items()}
    return {label: list(filter(None, texts)) for label, texts in listed.items() if any(texts)}
