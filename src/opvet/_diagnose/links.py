"""The evidence by which two diagnosed findings are one fault."""

from __future__ import annotations

import re
from collections.abc import Callable

from .._dialects import Tag, has_tag
from .._judge import Symptom, Verdict
from .._program import GRADIENT, Program, roles
from .._program.facts import KINDS, OF_LAYOUT, plain
from .._program.operators import operator_of
from .._program.trigger import Trigger
from .causes import has_strided_out
from .finding import Finding
from .identity import accounts_for, telling
from .matching import leaves, meets, spoils
from .patterns import UNKNOWN
from .signature import FailureSignature
from .spellings import by_rank, kernel_of
from .steps import computes

_KINDS_OF_KERNEL = (
    Tag.CAST | Tag.COMPARISON | Tag.CONVOLUTION | Tag.MATRIX_PRODUCT | Tag.POOL | Tag.SOFTMAX | Tag.REDUCTION
)


def follows_from(narrow: Finding, wide: Finding, on_host: bool = False) -> str:
    """Why `narrow` is no more than a case of `wide`, or "".

    `on_host` says that the backend runs PyTorch's CPU kernels.
    """
    comparable = _patterns_agree(wide, narrow) or wide.verdict is not narrow.verdict
    if comparable and accounts_for(wide, narrow.outcome):
        if meets(wide.trigger, narrow.program, through_leaves=True):
            return "its smallest case meets the trigger"
        if narrow.step and meets(wide.trigger, narrow.step, through_leaves=True):
            return "its failing step meets the trigger"
    if _pattern(narrow) in (None, _pattern(wide)) and spoils(wide, narrow.program, on_host):
        return "it calls the faulty kernel inside"
    return "the same fault, on less extreme values" if _is_fringe(narrow, wide) else ""


def shared_evidence(first: Finding, second: Finding) -> str:
    """What shows that two findings have one cause, in either order. "" if nothing does."""
    if first.cause and first.cause == second.cause:
        return "the same cause"
    if not FailureSignature.of(first.outcome).resembles(FailureSignature.of(second.outcome)):
        return ""
    if first.program.ops == second.program.ops and not set(first.nodes).isdisjoint(second.nodes):
        return "the same nodes of the model"
    if (first.cause and second.cause) or bool(first.program.earlier) != bool(second.program.earlier):
        return ""
    if not _patterns_agree(first, second):
        return ""
    if first.switch and first.switch == second.switch and share_a_core(first.program, second.program):
        return "the same setting cures the same operators"
    if not (first.trigger and second.trigger):
        return ""
    return next(filter(None, (rule(first, second) for rule in _RULES)), "")


def same_fault(first: Finding, second: Finding) -> bool:
    """Whether any evidence makes two findings one."""
    linked = shared_evidence(first, second) or follows_from(first, second) or follows_from(second, first)
    return first.id == second.id or bool(linked)


def lent_trigger(finding: Finding, program: Program) -> Trigger | None:
    """A finding's conditions for another operator, if a call of that meets them and may share the fault."""
    trigger, own = finding.trigger, finding.program
    if not (trigger and trigger.conditions) or trigger.loose or trigger.earlier or own.ops == program.ops:
        return None
    if len(own.nodes) != 1 or len(program.nodes) != 1:
        return None
    lent = Trigger.of(program, trigger.conditions)
    may_share = _is_particular(trigger) or (_are_of_one_kind(own, program) and has_pattern(finding))
    return lent if may_share and lent.matches(program) else None


def core(program: Program) -> frozenset[str]:
    """The operators that a graph computes with. Empty unless it has several such nodes."""
    ops = [node.op for node in program.nodes if computes(node) and node.op != GRADIENT]
    return frozenset(ops if len(ops) > 1 else ())


def share_a_core(first: Program, second: Program) -> bool:
    """Whether both are graphs, and one computes with all the operators that the other does."""
    fewer, more = sorted((core(first), core(second)), key=len)
    return bool(fewer) and fewer <= more


def has_pattern(finding: Finding) -> bool:
    return _pattern(finding) is not None


def _same_step(first: Finding, second: Finding) -> str:
    """One kernel, and either the same smallest call of it, the same exception or the same cure."""
    one, other = _step(first), _step(second)
    if list(map(kernel_of, one.ops)) != list(map(kernel_of, other.ops)) or first.switch != second.switch:
        return ""
    if first.outcome.symptom is Symptom.THREW:
        return "the same exception from the same kernel"
    if (first.step or second.step) and _call(one) == _call(other):
        return "the same failing step"
    fewer, more = sorted((_cures(first), _cures(second)), key=len)
    both = has_pattern(first) and has_pattern(second)
    return "the same kernel and the same cure" if fewer <= more and (fewer or (both and not more)) else ""


def _same_graph(first: Finding, second: Finding) -> str:
    if not share_a_core(first.program, second.program) or first.switch != second.switch:
        return ""
    named = has_pattern(first) and first.pattern == second.pattern
    return "the same operators fail together" if named or core(first.program) == core(second.program) else ""


def _same_conditions(first: Finding, second: Finding) -> str:
    """Two operators that fail and pass on the same cases, and give the same kind of wrong values.

    Many unrelated kernels mishandle a NaN or a stride, so such a condition counts only within one kind.
    """
    if len(first.program.nodes) > 1 or len(second.program.nodes) > 1 or first.switch != second.switch:
        return ""
    if has_tag(first.program, Tag.USERS_KERNEL):  # each has source code of its own
        return ""
    conditions = _conditions(first)
    if not conditions or conditions != _conditions(second) or _pattern(first) != _pattern(second):
        return ""
    related = _are_of_one_kind(first.program, second.program) and has_pattern(first)
    assert first.trigger
    return "the same trigger and pattern" if _is_particular(first.trigger) or related else ""


def _same_on_strided_out(first: Finding, second: Finding) -> str:
    """Both need an out= tensor that is not contiguous, and spoil it in a way that has no cause of its own."""
    strided = all(each.shrunk and has_strided_out(each.program) for each in (first, second))
    alike = has_pattern(first) and _pattern(first) == _pattern(second)
    return "the same pattern in a strided out=" if strided and alike else ""


def _is_particular(trigger: Trigger) -> bool:
    return any(
        each.modulus or each.fact.kind.startswith("mixed") or (type(each.value) is int and each.value > 4)
        for each in trigger.conditions
    )


def _are_of_one_kind(first: Program, second: Program) -> bool:
    return bool(operator_of(first.nodes[0]).tags & operator_of(second.nodes[0]).tags & _KINDS_OF_KERNEL)


_RULES: tuple[Callable[[Finding, Finding], str], ...] = (
    _same_step,
    _same_graph,
    _same_conditions,
    _same_on_strided_out,
)


def _pattern(finding: Finding) -> str | None:
    """The kind of pattern, without its numbers, names and dtypes; None if none is known."""
    text = finding.pattern.lower().rstrip(".")
    if text.startswith(UNKNOWN) or not text:
        return None
    text = text.partition(" are ignored: ")[0] if text.startswith("the strides of") else text
    text = re.sub(r"(?<=strides of )`[^`]+`|`(self|input|x|other|data)`", "#", text)
    return re.sub(r"\b(b?float|u?int)\d+\b|[\d,.-]+", "#", text)


def _patterns_agree(first: Finding, second: Finding) -> bool:
    return len({_pattern(first), _pattern(second)} - {None}) < 2


def _is_fringe(near: Finding, far: Finding) -> bool:
    """Whether the imprecise finding `near` is the wrong finding `far`, on less extreme values."""
    return (
        (near.verdict, far.verdict) == (Verdict.IMPRECISE, Verdict.WRONG)
        and near.trigger is not None
        and any(KINDS[each.fact.kind].of_values for each in near.trigger.conditions)
        and meets(near.trigger, far.program)
    )


def _step(finding: Finding) -> Program:
    """The call of the kernel that fails, if that is known; otherwise the smallest case."""
    lowered = leaves(finding.program) if len(finding.program.nodes) == 1 else None
    return finding.step or (lowered if lowered and len(lowered.nodes) == 1 else finding.program)


def _call(program: Program) -> object:
    """A case without its names and values."""
    program = by_rank(program)
    operands = [(each.shape, each.dtype, each.layout.kinds) for each in program.inputs.values()]
    settings = [
        {key: plain(arg) for key, arg in node.args.items() if key not in dict(roles.slots(node))}
        for node in program.nodes
    ]
    return operands, settings


def _cures(finding: Finding) -> set[object]:
    """The kinds of change that make the smallest case pass. A default that must hold is not among them."""
    assert finding.trigger
    cures: set[object] = set()
    for each in telling(finding.trigger.conditions):
        kind, arg = each.fact.kind, each.fact.arg
        if each.value is False or kind == "requires_grad":
            continue
        if kind in OF_LAYOUT:
            cures.add("layout")
        elif kind in ("dtype", "floating") or "dtype" in arg or arg == "to":
            cures.add("dtype")
        elif kind in ("attribute", "item", "unequal", "asymmetric", "given"):
            cures.add(arg)
        else:
            cures.add((kind, arg * (kind == "role"), each.test, each.modulus))
    return cures


def _conditions(finding: Finding) -> set[object]:
    """A trigger's conditions without the names of operands, to compare those of two operators."""
    assert finding.trigger
    operands = dict(roles.slots(finding.program.nodes[0]))
    return {
        (fact.kind, "" if fact.arg in operands else fact.arg, fact.axis, each.test, each.value, each.modulus)
        for each in telling(finding.trigger.conditions)
        for fact in [each.fact]
    }
