"""On a backend that converts each model before it runs it: whether a fault arises in that conversion."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from .._backends.check import Checker
from .._backends.check.replies import judge_reply
from .._backends.worker.contract import Converted, Switch
from .._backends.worker.messages import Reply, ReplyStatus
from .._dialects import dialect, try_evaluate
from .._judge import Outcome, Symptom, Verdict
from .._program import Program
from .spellings import without_argument


def unknown_step(converter: str) -> str:
    """The note for a finding on which no experiment has told the two steps apart."""
    return f"It is not known whether the fault lies in {converter}, or in what runs the converted model."


def step_at_fault(program: Program, outcome: Outcome, cure: Mapping[str, str], checker: Checker) -> str:
    """A note that blames the converter or clears it, if an experiment shows which, and else says so."""
    converter = checker.backend.converter
    if cure and _is_after_conversion(cure, checker.backend.switches):
        return f"The fault arises after {converter}: the same converted model is right with the switch."
    if outcome.symptom is Symptom.THREW and _ask(program, checker).converted.get("died"):
        return f"The fault lies in {converter}: its process dies, and nothing is run."
    if outcome.symptom not in (Symptom.VALUES, Symptom.SHAPE, Symptom.DTYPE):  # the tests below read results
        return unknown_step(converter)
    reply = _ask(program, checker)
    evidence = _declared_shape(program, reply.converted) or _ignored_argument(program, reply, checker)
    if evidence:
        return f"The fault lies in {converter}: {evidence}."
    if "results" in reply.converted:
        other = Reply(ReplyStatus.RAN, results=reply.converted["results"], precision=reply.precision)
        verdict = judge_reply(program, dialect(program.dialect).evaluate(program), other).verdict
        if verdict is Verdict.OK:
            return f"The fault arises after {converter}: other kernels get the converted model right."
        if verdict is outcome.verdict:
            return (
                f"Other kernels get the converted model wrong too, so the fault lies in {converter} "
                "or in code that the kernels share."
            )
    return unknown_step(converter)


def _is_after_conversion(cure: Mapping[str, str], switches: Sequence[Switch]) -> bool:
    return any(
        (switch["options"] == cure and switch.get("after_conversion", False))
        or _is_after_conversion(cure, switch.get("finer", ()))
        for switch in switches
    )


def _ask(program: Program, checker: Checker) -> Reply:
    return checker.ask(program, dialect(program.dialect).encode(program, None), want_kernel=True)


def _declared_shape(program: Program, converted: Converted) -> str:
    expected = dialect(program.dialect).evaluate(program).values.values()
    for shape, value in zip(converted.get("shapes", ()), expected, strict=False):
        right = value.data.shape
        if shape is not None and (
            len(shape) != len(right) or any(a not in (None, b) for a, b in zip(shape, right, strict=True))
        ):
            return f"the converted model already declares a result of shape {tuple(shape)}, not {right}"
    return ""


def _ignored_argument(program: Program, reply: Reply, checker: Checker) -> str:
    """If one converted model is right without an argument and wrong with it, the argument was dropped."""
    if not (digest := reply.converted.get("digest")):
        return ""
    for index, node in enumerate(program.nodes):
        for key in node.args:
            for other in without_argument(program, index, key):
                if _is_right_for(other, reply) and _ask(other, checker).converted.get("digest") == digest:
                    return f"it writes the same model with and without `{key}` of {node.op}"
    return ""


def _is_right_for(program: Program, reply: Reply) -> bool:
    expected = try_evaluate(program)
    return expected is not None and judge_reply(program, expected, reply).verdict is Verdict.OK
