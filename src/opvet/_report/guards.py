"""`guards.py`: the plans for a run's faulty kernels, as a file that a person can read and edit."""

from __future__ import annotations

import ast
import itertools
import keyword
import math
import textwrap
from collections.abc import Sequence

from .._diagnose.finding import Releases
from .._dialects.aten.repro import laid_out
from .._dialects.aten.source import literal
from .._dialects.literals import Attachments
from .._program import Program, Tensor
from .._remedy.aten.plans import GuardPlan
from .._remedy.aten.rewriting import LAST_RESORT
from .target import Target
from .text import printable

FIRST_LINE = '"""Workarounds for faulty PyTorch kernels, written by `opvet guard`.'
COPY = "opvet_guard"  # the package beside a file that has to work without opvet

_WIDTH = 96
_HEAD = f'''{FIRST_LINE}

Importing this file installs them; do so after any vendor plug-in. `guard.status()` lists them,
`guard.remove()` takes them out, and OPVET_GUARDS_OFF=1 keeps them off.
"""
'''
_FROM_OPVET = "from opvet import guard\nfrom opvet.guard import remedies"
_FROM_COPY = f"""sys.path.append(os.path.dirname(os.path.abspath(__file__)))  # where {COPY} lies
import {COPY} as guard
from {COPY} import remedies"""


def guards_source(named: Sequence[tuple[str, GuardPlan]], target: Target, standalone: bool) -> str:
    """The file's text, for plans with their guards' names. If `standalone`, it does not import opvet.

    `target` is the live backend. A stored run's text gets in only as a comment or a string.
    """
    device = target.name.partition(":")[2].partition(":")[0]
    plug_ins = [name for name in target.versions if name != "torch" and name.isidentifier()]
    imports = [*(["import os", "import sys", ""] if standalone else []), "import torch"]
    imports += [*(f"import {name}" for name in plug_ins), "", _FROM_COPY if standalone else _FROM_OPVET]
    guards = []
    for finding, group in itertools.groupby(named, lambda pair: pair[1].kernel.finding):
        lines = _comment(f"{finding.id}: {finding.pattern or finding.outcome.reason}")
        lines += [line for name, plan in group for line in _guard(name, plan, device, plug_ins)]
        guards += [f"    {line}" for line in lines]
    proved = _comment(f"Proved on {target.name}, {target.releases}.")
    return "\n".join([_HEAD, *imports, "", *proved, "guard.install(", *guards, ")", ""])


def _guard(name: str, plan: GuardPlan, device: str, plug_ins: Sequence[str]) -> list[str]:
    kernel = plan.kernel
    (node,) = kernel.smallest.nodes
    remedy = plan.method.source
    if device != "cpu" and plan.method != LAST_RESORT:
        remedy = f"({remedy}, {LAST_RESORT.source})"
    fields = [
        ", ".join(map(repr, (name, f"{node.op}.{node.overload}".rstrip("."), device))) + ",",
        *_when(kernel.when),
        f"remedy={remedy},",
        *(
            _comment(f"No probe, so it stays on: {plan.unprobed}.")
            if plan.unprobed
            else _probe(kernel.smallest)
        ),
        *_releases(kernel.finding.releases, plug_ins),
    ]
    return ["guard.Guard(", *(f"    {field}" for field in fields), "),"]


def _releases(bisected: Releases | None, plug_ins: Sequence[str]) -> list[str]:
    if bisected is None:
        return [f"package={package!r}," for package in plug_ins[:1]]
    fields = {"package": bisected.package, "since": bisected.since, "fixed_in": bisected.fixed_in}
    return [f"{key}={value!r}," for key, value in fields.items() if value]


def _when(source: str) -> list[str]:
    """A long trigger gets a line for each condition."""
    head, _, text = source.partition(": ")
    test = ast.parse(text, mode="eval").body
    if len(source) <= _WIDTH or not isinstance(test, ast.BoolOp):
        return [f"when={source},"]
    word = "and" if isinstance(test.op, ast.And) else "or"
    loose = (ast.BoolOp, ast.IfExp)
    first, *rest = (
        f"({ast.unparse(part)})" if isinstance(part, loose) else ast.unparse(part) for part in test.values
    )
    return [f"when={head}: (", f"    {first}", *(f"    {word} {part}" for part in rest), "),"]


def _comment(text: str) -> list[str]:
    return [f"# {line}" for line in textwrap.wrap(printable(text[:600]), 100)]


def _probe(case: Program) -> list[str]:
    tensors = {name: _tensor(tensor) for name, tensor in case.inputs.items()}
    arguments = [(key, literal(arg, tensors)) for key, arg in case.nodes[0].args.items()]
    pairs = [
        f"**{{{key!r}: {text}}}" if keyword.iskeyword(key) else f"{key}={text}" for key, text in arguments
    ]
    lines = [""]
    for pair in pairs:
        fits = not lines[-1] or len(pair + lines[-1]) < _WIDTH
        lines[-1:] = [f"{lines[-1]} {pair},".strip()] if fits else [lines[-1], f"{pair},"]
    if len(lines) == 1 and len(lines[0]) < _WIDTH - 20:
        return [f"probe=lambda device: dict({lines[0][:-1]}),"]
    return ["probe=lambda device: dict(", *(f"    {line}" for line in lines), "),"]


def _tensor(tensor: Tensor) -> str:
    """A probe's operand. A fixed pattern replaces values that are private, or too many to write."""
    attachments = Attachments()
    source = laid_out("x", tensor, attachments)
    if not (tensor.private or attachments.arrays or "from_numpy" in source):
        return source.replace("np.", "torch.")
    strides, offset = tensor.layout.strides(tensor.shape), tensor.layout.offset
    span = tensor.layout.span(tensor.shape)
    plain = tensor.layout.plain and span == math.prod(tensor.shape)
    view = f"view({tensor.shape})" if plain else f"as_strided({tensor.shape}, {strides}, {offset})"
    return f"(torch.arange({span}) * 5 % 11 - 4).to(device=device, dtype=torch.{tensor.dtype}).{view}"
