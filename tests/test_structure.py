"""Only `_dialects` knows the dialects and the operators by name. Other code asks it."""

import ast
import re
from functools import cache
from pathlib import Path

import onnx
import pytest

import opvet

PACKAGE = Path(opvet.__file__).parent
ONNX_OPERATORS = {schema.name for schema in onnx.defs.get_all_schemas()}

# These write or run the calls of one dialect, so they must spell its operators.
SPELL_CALLS = (
    "_dialects/",
    "_backends/worker/",
    "guard/",
    "_remedy/aten/",
    "_remedy/onnx/",
    "_cases/families/",
    "_cases/graphs/",
)
NAME_DIALECTS = (
    "_dialects/",
    "_backends/worker/",  # has no opvet to ask
    "_cases/draft.py",  # tells a family which of its two spellings to write
    "_program/graph.py",  # defines the names
)


def texts(node):
    """The strings that an expression is, or lists."""
    if isinstance(node, ast.Constant):
        return [node.value] if isinstance(node.value, str) else []
    items = node.keys if isinstance(node, ast.Dict) else getattr(node, "elts", ())
    return [text for item in items for text in texts(item)]


def mentions(node, name):
    return any(name in (getattr(part, "attr", ""), getattr(part, "id", "")) for part in ast.walk(node))


def asks_for_a_dialect(node):
    if isinstance(node, ast.Compare):
        named = {"aten", "onnx"} & {text for side in (node.left, *node.comparators) for text in texts(side)}
        return bool(named) and not mentions(node, "namespace")
    if isinstance(node, ast.Call) and getattr(node.func, "attr", "") == "startswith":
        return "aten." in texts(node.args[0])
    return isinstance(node, ast.Dict | ast.Tuple | ast.List | ast.Set) and {"aten", "onnx"} <= {*texts(node)}


def is_operator(text):
    return text in ONNX_OPERATORS or bool(re.fullmatch(r"aten\.[\w.]+", text))


def lists_operators(node):
    if isinstance(node, ast.Compare) and (mentions(node, "op") or mentions(node, "ops")):
        named = {text for side in (node.left, *node.comparators) for text in texts(side)}
        return bool(named - {"backward"})  # a trigger's word for the gradient node
    words = [word for text in texts(node) for word in text.split()]
    return sum(map(is_operator, words)) > max(1, len(words) // 2)


@cache
def nodes_in(path):
    return list(ast.walk(ast.parse(path.read_text(encoding="utf-8"))))


def places(is_forbidden, exempt):
    return [
        f"{name}:{node.lineno}"
        for path in sorted(PACKAGE.rglob("*.py"))
        if not (name := path.relative_to(PACKAGE).as_posix()).startswith(exempt)
        for node in nodes_in(path)
        if is_forbidden(node)
    ]


def test_no_code_asks_which_dialect_it_has():
    assert not places(asks_for_a_dialect, NAME_DIALECTS), "ask FEATURES or Dialect for the difference"


def test_no_code_keeps_a_list_of_operators():
    assert not places(lists_operators, SPELL_CALLS), "declare it in the registry, and ask operator_of"


def test_only_the_writers_of_cases_ask_a_draft_for_its_dialect():
    writers = ("_cases/draft.py", "_cases/families/", "_cases/graphs/")
    assert not places(lambda node: getattr(node, "attr", "") == "aten" and mentions(node, "draft"), writers)


@pytest.mark.parametrize(
    "code",
    [
        "program.dialect != 'onnx'",
        "{'aten': 12, 'onnx': 1}",
        "op.startswith('aten.')",
        "node.op == 'Dropout'",
        "'conv' in node.op.lower()",
        "('aten.mm', 'aten.addmm')",
        "'Abs Neg Sign'.split()",
    ],
)
def test_these_checks_see_what_they_forbid(code):
    assert any(asks_for_a_dialect(node) or lists_operators(node) for node in ast.walk(ast.parse(code)))
