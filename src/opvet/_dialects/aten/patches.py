"""Calls that go through the Python functions which are patched in a backend's process, as a user's would.

Every other call is made through `torch.ops`, which reaches exactly one overload and no patch.
"""

from __future__ import annotations

import inspect
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch

from ..._program import Node, Program, Ref
from ..isolation import isolated
from .call_sites import FUNCTIONAL, METHOD, SIGNS
from .source import Spelling, call_source, literal, statement, variables
from .spelling import checked_speller, spellings

# The functions and arguments of `torch.nn.functional` that ATen has other names for.
_FUNCTIONS = {"cross_entropy_loss": "cross_entropy", "log_sigmoid": "logsigmoid", "nll_loss_nd": "nll_loss"}
_KEYWORDS = {"self": "input", "indices": "input", "output_size": "size", "scale_factors": "scale_factor"}
_REDUCTIONS = ("none", "mean", "sum")
_UPSAMPLING = re.compile(r"_?upsample_(\w+?)\dd(_aa)?")


def patched_speller(program: Program, patched: Collection[str]) -> Spelling:
    """Spells a call by one of the `patched` functions, if one makes just that call."""
    if not any(_reached(node, patched) for node in program.nodes):
        return call_source
    return checked_speller(program, lambda node, names: _through(_reached(node, patched), node, names))


def with_patches(program: Program, case: Mapping[str, Any], patched: Collection[str]) -> Mapping[str, Any]:
    """See `Dialect.with_patches`."""
    if "source" not in case or not any(_reached(node, patched) for node in program.nodes):
        return case
    source = case["source"]
    for exact, spelt in _statements(program, patched).items():
        source = source.replace(f" {exact}\n", f" {spelt}\n")
    return {**case, "source": source}


@isolated
def _statements(program: Program, patched: Collection[str]) -> dict[str, str]:
    """The statement that stands for each one of `function_source` that reaches a patch."""
    names, spell = variables(program), patched_speller(program, patched)
    return {
        statement(node, call_source(node, names), names): statement(node, spell(node, names), names)
        for node in program.nodes
        if _reached(node, patched)
    }


def _reached(node: Node, patched: Collection[str]) -> list[str]:
    """The patched functions for a node's operator. If it is a model's, only those that the model calls."""
    name = node.op.partition(".")[2]
    family, _, member = name.partition("_")
    own = "to" if name == "_to_copy" else name
    functions = [
        f"{FUNCTIONAL}.{_functional_name(name)}",
        f"torch.{name}",
        f"torch.{family}.{member}",
        f"{METHOD}.{own}",
        *([f"{METHOD}.{SIGNS[name][1]}"] if name in SIGNS else []),
    ]
    return [each for each in functions if each in patched and (not node.via or each in node.via.split())]


def _functional_name(name: str) -> str:
    return "interpolate" if _UPSAMPLING.fullmatch(name) else _FUNCTIONS.get(name, name.removesuffix("_"))


def _through(functions: Collection[str], node: Node, names: Mapping[str, str]) -> Iterator[str]:
    """Ways to write the call with one of these functions. Not all of them are right."""
    for function in functions:
        yield from spellings(node, names, function)
        if function.startswith(FUNCTIONAL):
            yield from _by_keywords(function, node, names)


def _by_keywords(function: str, node: Node, names: Mapping[str, str]) -> Iterator[str]:
    """For a function of `torch.nn.functional` whose arguments differ from its operator's."""
    stock = getattr(torch.nn.functional, function.rpartition(".")[2], None)
    if not inspect.isfunction(stock):
        return
    name, parameters = node.op.partition(".")[2], inspect.signature(stock).parameters
    args = {_KEYWORDS.get(key, key): arg for key, arg in node.args.items()}
    if isinstance(args.get("reduction"), int):
        args["reduction"] = _REDUCTIONS[args["reduction"]]
    if name.endswith("_"):
        args["inplace"] = True
    if upsampling := _UPSAMPLING.fullmatch(name):
        args |= {"mode": upsampling[1].replace("_", "-"), "antialias": bool(upsampling[2])}
    parts, by_place = [], True
    for key, parameter in parameters.items():
        required = parameter.default is parameter.empty
        by_place &= required or isinstance(args.get(key), Ref)
        if key in args or required:
            text = literal(args.get(key), names)
            parts.append(text if by_place else f"{key}={text}")
    yield f"{function}({', '.join(parts)})"
