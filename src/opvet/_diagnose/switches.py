"""Finding a setting of the runtime, such as an optimiser turned off, that makes a fault go away."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from .._backends import Worker
from .._backends.check import Checker
from .._errors import UsageError
from .._judge import Symptom, Verdict
from .._program import Program

CURED_BY = "It is cured by "  # begins the note that explains a switch
_FEWEST_ROUNDS, _MOST_ROUNDS = 2, 8
_CHEAP_SECONDS = 0.5
_MANY_PASSES = 4  # fewer values of one option are levels, each of which turns off many passes


def find_switch(
    program: Program, checker: Checker, first: Mapping[str, str] | None = None
) -> Mapping[str, str]:
    """The `--option` pairs of the finest switch that cures `program`; empty if none does.

    `first` is a guess, which is the answer if it cures.
    """
    if first and cures(first, program, checker):
        return first
    return _finest(checker.backend.switches, program, checker)


def one_pass(options: Mapping[str, str], switches: Sequence[Mapping[str, Any]]) -> bool:
    """Whether these options turn off a single pass of the runtime, and so name a cause."""
    finer = (each for switch in switches for each in switch.get("finer", ()))
    siblings = [each["options"] for each in finer if each["options"].keys() == options.keys()]
    return options in siblings and len(siblings) >= _MANY_PASSES


def cures(options: Mapping[str, str], program: Program, checker: Checker) -> bool:
    """Whether the case passes with these options, and fails without."""
    return any(_cures({"options": options, "restart": anew}, program, checker) for anew in (False, True))


def explanation(options: Mapping[str, str], switches: Sequence[Mapping[str, Any]]) -> str:
    """The backend's name for the switch with these options, or "" if the options say enough."""
    for switch in switches:
        own = switch.get("name", "") if switch["options"] == options else ""
        if found := own or explanation(options, switch.get("finer", ())):
            return str(found)
    return ""


def _finest(switches: Sequence[Mapping[str, Any]], program: Program, checker: Checker) -> Mapping[str, str]:
    # Those that need a new process cost the most, so they come last.
    for switch in sorted(switches, key=lambda switch: bool(switch.get("restart"))):
        if _cures(switch, program, checker):
            return _finest(switch.get("finer", ()), program, checker) or dict(switch["options"])
    return {}


def _cures(switch: Mapping[str, Any], program: Program, checker: Checker) -> bool:
    options, spec = switch["options"], checker.worker.spec
    if options.items() <= spec.options.items():
        return False
    if not switch.get("restart"):
        return _decides(program, checker, checker, options)
    try:
        with Checker(Worker(replace(spec, options={**spec.options, **options})), checker.deadline) as other:
            other.patience = checker.patience
            return _decides(program, checker, other, {})
    except UsageError:  # the backend does not start with it
        return False


def _decides(program: Program, plain: Checker, switched: Checker, options: Mapping[str, str]) -> bool:
    """Whether the case passes with the switch and fails without. Repeated, as the fault may be flaky."""
    cheap_until = time.monotonic() + _CHEAP_SECONDS
    for done in range(_MOST_ROUNDS):
        if done >= _FEWEST_ROUNDS and time.monotonic() > cheap_until:
            break
        if switched.check(program, options=options).verdict is not Verdict.OK:
            return False
        without = plain.check(program)
        if not without.verdict.faulty:
            return False
        if without.symptom is Symptom.HUNG:
            break  # each costs all of the backend's patience
    return True
