"""`issue.md`: a finding as the text of a bug report."""

from __future__ import annotations

from collections.abc import Mapping

from .._version import __version__
from .description import PRIVATE, facts, headline
from .record import FindingRecord
from .target import Target
from .text import code_block, code_span, markdown

_LONGEST_REPRO = 200  # lines
DRIVER_FILE = "migraphx_program.py"


def issue_text(record: FindingRecord, target: Target, files: Mapping[str, bytes]) -> str:
    """The report in Markdown. `files` are the others in the finding's folder, by name."""
    title = f"{headline(record)} on {target.name}"
    if record.trigger and len(record.trigger) <= 80 and record.trigger != "every case tried":
        title += f" when {record.trigger}"
    parts = [f"# {markdown(title)}"]
    if record.private:
        parts.append(f"> **Before you post this:** {PRIVATE}")
    parts += [
        markdown(f"On {target.releases or target.name}: {record.reason.removesuffix('.')}."),
        code_block("\n".join(record.case), "text"),
    ]
    if record.expected:
        parts.append(code_block(f"expected {record.expected}\ngot      {record.actual}", "text"))
    found = [f"- **{label}:** {markdown('. '.join(texts))}" for label, texts in facts(record).items()]
    found += [f"- {markdown(note)}" for note in record.notes]
    if not record.shrunk:
        found.append("- Shrinking did not run to its end, so a smaller case may fail too.")
    parts += [
        "## What is known",
        "\n".join(found),
        *_reproducing(files),
        "## Environment",
        _environment(target),
    ]
    parts.append(
        f"Found by opvet {__version__} as {code_span(record.id)}. The expected values come from its "
        "reference, which computes floats in float64 on the CPU."
    )
    return "\n\n".join(parts) + "\n"


def _reproducing(files: Mapping[str, bytes]) -> list[str]:
    parts = []
    if script := files.get("repro.py", b"").decode():
        needs = ", ".join(
            code_span(name)
            for name in files
            if name.endswith((".onnx", ".npz", ".zip")) or name.startswith(("kernel_", "kernel."))
        )
        how = "It exits 1 while the fault is there, 0 once it is gone, and 2 if it could not run."
        parts += ["## To reproduce", f"Run `repro.py`{f' with {needs} beside it' if needs else ''}. {how}"]
        if script.count("\n") <= _LONGEST_REPRO:
            parts.append(code_block(script, "python"))
    if program := files.get(DRIVER_FILE, b"").decode():
        command = code_span(f"migraphx-driver verify {DRIVER_FILE}")
        parts.append(f"The same case as a MIGraphX program, for {command}, which makes inputs of its own.")
        if len(program) <= 100 * _LONGEST_REPRO:
            parts.append(code_block(program, "python"))
    if kernels := [code_span(name) for name in files if name.startswith("kernel-")]:
        parts.append(f"The generated source is in {', '.join(kernels)}.")
    return parts


def _environment(target: Target) -> str:
    rows = [
        ("backend", target.name),
        *target.versions.items(),
        *target.environment.items(),
        *(("option", f"{key}={value}") for key, value in target.options.items()),
        *(("preloaded", preload) for preload in target.preloads),
    ]
    return "\n".join(f"- {markdown(key)}: {code_span(value)}" for key, value in rows if value)
