"""What the repro of a user's kernel has beyond any other: its harness, and a test to paste."""

from __future__ import annotations

import textwrap
from collections.abc import Sequence
from pathlib import Path

from ... import _custom
from ..._program import Program, Ref
from ..literals import DATA_FILE, Attachments
from .source import literal, variables

PYTEST_FILE = "pytest_case.py"
_WORKER = Path(__file__).parents[2] / "_backends" / "worker"
_PICKLED = "kernel.pickle"


def opening(kernel: _custom.Kernel, program: Program, attachments: Attachments) -> str:
    """The lines that define `kernel`."""
    for name in ("kernel_file.py", "kernel_harness.py"):
        attachments.file(name, (_WORKER / name).read_bytes())
    path = repr(kernel.file) if kernel.is_file else attachments.file(_PICKLED, Path(kernel.file).read_bytes())
    return (
        "from kernel_file import open_kernel  # these two files lie beside this one\n"
        "from kernel_harness import Harness\n\n"
        f"opened = open_kernel({path}, {kernel.source!r}, device)\n"
        f"kernel = Harness(opened.on(device), results={len(program.nodes[0].outputs)})\n"
    )


def add_pytest_case(
    kernel: _custom.Kernel, program: Program, inputs: Sequence[str], attachments: Attachments
) -> None:
    """`inputs` has the line that makes each input of the Program, in order."""
    call, names = program.nodes[0], variables(program)
    lines = [
        line for name, line in zip(program.inputs, inputs, strict=True) if Ref(name) in call.args.values()
    ]
    only = ", ".join(f"{key!r}: {literal(arg, names)}" for key, arg in call.args.items())
    subject = ", ".join(map(repr, filter(None, (kernel.file, kernel.source))))
    subject = subject if kernel.is_file else "kernel, reference, inputs"
    stored = any("data[" in line for line in lines)
    body = [
        'device = "cpu"  # opvet moves the tensors to the device of the example',
        *[f'data = np.load(Path(__file__).with_name("{DATA_FILE}"))'] * stored,
        *lines,
        f"only = {{{only}}}",
        f"report = opvet.sweep_kernel({subject}, only=only, out=tmp_path / 'run')",
        "assert report.ok, [finding.reason for finding in report.findings]",
    ]
    imports = ["from pathlib import Path\n"] * stored + ["import numpy as np"] * ("np." in "".join(body))
    remark = "" if kernel.is_file else " It needs your kernel, reference and inputs."
    head = [f'"""A regression test to paste into your suite.{remark}"""\n', *imports, "import opvet"]
    test = f"def test_{call.op.partition('.')[2]}(tmp_path):\n" + textwrap.indent("\n".join(body), "    ")
    attachments.file(PYTEST_FILE, "\n".join([*head, "import torch\n\n", test, ""]).encode())
