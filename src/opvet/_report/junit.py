"""A run as JUnit XML: a test for each finding, known failure and operator."""

from __future__ import annotations

from xml.etree import ElementTree

from .conclusion import conclusion
from .description import description, headline
from .overview import overview, standing
from .record import Report
from .text import printable


def junit_xml(report: Report) -> bytes:
    """Some test fails, or is in error, exactly if the exit status is not 0."""
    suite = ElementTree.Element("testsuite", name=printable(f"opvet {report.command} {report.backend}"))
    properties = ElementTree.SubElement(suite, "properties")
    facts = {"seed": str(report.seed), **report.versions, **report.environment}
    for name, value in (*facts.items(), *((f"option {key}", text) for key, text in report.options.items())):
        ElementTree.SubElement(properties, "property", name=printable(name), value=printable(value))

    def test(name: str, result: str = "", kind: str = "", message: str = "", *lines: str) -> None:
        place = printable(f"opvet.{report.command}.{report.backend}")
        case = ElementTree.SubElement(suite, "testcase", classname=place, name=printable(name), time="0")
        if result:
            element = ElementTree.SubElement(case, result, type=kind, message=printable(message))
            element.text = "\n".join(map(printable, lines))

    for finding in report.findings:
        fails = report.exit_status != 0 and report._fails_on(finding)
        message = f"{'known failure: ' if finding.known else ''}{headline(finding)}"
        lines = [
            f"{label}: {text}" for label, texts in description(finding, report).items() for text in texts
        ]
        test(finding.id, "failure" if fails else "skipped", finding.verdict, message, *lines)
    shown = {each.id for finding in report.findings if finding.known for each in (finding, *finding.variants)}
    for entry in report.known:
        status = entry["status"]
        if status == "fixed" or entry["name"] not in shown:
            result = "skipped" if status != "fixed" else "failure" if report.strict else ""
            test(f"known: {entry['name']}", result, status, f"{status}: {standing(entry)}")
    faulty = {op for finding in report.findings for op in (*finding.ops, *finding.also_in)}
    for op in report.checked_ops:
        if op not in faulty:
            test(op)
    reasons = {each["op"]: each for each in report.not_checked if each["op"] not in report.checked_ops}
    for op, each in reasons.items():
        test(op, "skipped", each["verdict"], each["reason"])
    if report.exit_status == 3 or (report.exit_status and suite.find("*/failure") is None):
        test("the run", "error" if report.exit_status == 3 else "failure", report.state, conclusion(report))
    output = [f"{label}: {line}" for label, lines in overview(report).items() for line in lines]
    ElementTree.SubElement(suite, "system-out").text = "\n".join(
        map(printable, [*output, conclusion(report)])
    )
    totals = {"tests": "testcase", "failures": "*/failure", "errors": "*/error", "skipped": "*/skipped"}
    suite.attrib |= {name: str(len(suite.findall(path))) for name, path in totals.items()}
    suite.set("time", f"{report.seconds:.2f}")
    root = ElementTree.Element("testsuites")
    root.append(suite)
    ElementTree.indent(root)
    return bytes(ElementTree.tostring(root, encoding="utf-8", xml_declaration=True)) + b"\n"
