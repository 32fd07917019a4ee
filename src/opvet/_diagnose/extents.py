"""Which extents a fault depends on: thresholds, residues, sets and products."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import combinations, islice

from .._program import Program, edits, roles
from .._program.facts import SIZES, Fact
from .._program.resize import FreeExtent, free_axes, resize, resized, variables
from .._program.trigger import Condition
from .gradients import refitted
from .induction import is_ceiling
from .observation import Observation
from .survey import Survey

_GLANCE = (2, 3, 4, 8, 33, 256)
_QUICK_GLANCE = (3, 16)
_SCAN = (*range(1, 18), 24, 31, 32, 40, 48, 63, 64, 65, 96, 127, 128, 129, 255, 257)
_QUICK_SCAN = (1, 2, 4, 5, 7, 8, 32, 33)
_ROOMY = 3
_CROWD = 1024  # elements, among which rare values turn up
_PAIRS = 6
_TIES = 4


def _variables(survey: Survey, program: Program, apart: bool = False) -> list[FreeExtent]:
    key = survey.cached.fingerprint(program), apart
    if key not in survey.variables:
        survey.variables[key] = _find_variables(survey, program, apart)
    return survey.variables[key]


def _find_variables(survey: Survey, program: Program, apart: bool) -> list[FreeExtent]:
    incoming = {ref.name for node in program.nodes for ref in node.args.get("grad_outputs") or () if ref}
    found = variables(program, lambda grown: survey.cached.valid(refitted(grown)), apart)
    return [variable for variable in found if any(name not in incoming for name, _ in variable.axes)]


def _square(found: Sequence[FreeExtent]) -> Iterator[FreeExtent]:
    """Spatial axes together, as in a 3x3 kernel."""
    by_inputs: dict[object, list[FreeExtent]] = {}
    for variable in found:
        if all(axis >= 2 for _, axis in variable.axes):
            by_inputs.setdefault((variable.extent, *(name for name, _ in variable.axes)), []).append(variable)
    for group in by_inputs.values():
        if len(group) > 1:
            axes = tuple(axis for variable in group for axis in variable.axes)
            numbers = tuple(dict.fromkeys(number for variable in group for number in variable.numbers))
            yield FreeExtent(group[0].extent, axes, numbers)


def _lifted(survey: Survey, program: Program) -> Iterator[tuple[Program, FreeExtent]]:
    """The case with a new first axis. Growing it separates the last extent from the number of elements."""
    lifted = survey.first_valid(edits.with_axis(program, 0))
    if lifted is not None:
        highest = edits.highest_rank(lifted)
        for variable in _variables(survey, lifted):
            if all(axis == 0 and len(lifted.inputs[name].shape) == highest for name, axis in variable.axes):
                yield lifted, variable
                return


def _ways_to_grow(survey: Survey, program: Program) -> list[tuple[Program, FreeExtent]]:
    found = _variables(survey, program)
    return [*((program, variable) for variable in (*found, *_square(found))), *_lifted(survey, program)]


def roomy(survey: Survey, program: Program) -> Program:
    """The case with 3 elements along each axis that had one. Many errors do not show on one element."""
    for variable in _variables(survey, program):
        if variable.extent == 1 and not variable.numbers:
            shapes = (program.inputs[name].shape[axis] for name, axis in variable.axes)
            if all(extent == 1 for extent in shapes) and survey.valid(
                grown := resize(program, variable, _ROOMY)
            ):
                program = grown
    return program


def spacious(survey: Survey) -> Program | None:
    """The smallest case with two axes or more, and room along them. None if that does not fail."""
    program = survey.program
    flat = edits.highest_rank(program) < 2 and not survey.few
    lifted = survey.first_valid(edits.with_axis(program, 0)) if flat else None
    cases = (survey.judge(roomy(survey, case)) for case in (lifted, program) if case)
    return next((sample.program for sample in cases if sample and sample.failed), None)


def crowded(survey: Survey, conditions: Sequence[Condition]) -> Program:
    """The smallest case on some hundred elements, if it then still meets these conditions and fails."""
    program = survey.program
    free = [variable for variable in _variables(survey, program) if not variable.numbers]
    times = round((_CROWD / max(program.elements, 1)) ** (1 / max(len(free), 1)))
    for variable in free if times > 1 else ():
        grown = resize(program, variable, times * variable.extent)
        if not any(map(Observation(grown, True).misses, conditions)) and survey.fails(grown):
            program = grown
    return refitted(program)


def add_last_axis(survey: Survey) -> None:
    """Grow an axis behind the last one. The shrinker removed it if the fault needs its extent to be 1."""
    rank = edits.highest_rank(survey.program)
    if longer := survey.first_valid(edits.with_axis(survey.program, rank)):
        name = next(name for name, tensor in longer.inputs.items() if len(tensor.shape) > rank)
        for extent in (2, 5):
            survey.record(survey.first_valid(islice(resized(longer, name, rank, extent), _TIES)))


def narrow_fixed_axes(survey: Survey) -> None:
    """Try an extent of 1 on each axis that cannot grow, such as a kernel that is as wide as its input."""
    program = survey.program
    growing = {axis for variable in _variables(survey, program) for axis in variable.axes}
    for name, axis in free_axes(program):
        if (name, axis) not in growing and program.inputs[name].shape[axis] > 1:
            survey.record(survey.first_valid(islice(resized(program, name, axis, 1), _TIES)))


def go_below(survey: Survey) -> None:
    """Try each extent one smaller, and at 1. The shrinker stopped here, so these should pass."""
    for variable in _variables(survey, survey.program):
        if variable.extent > 1:
            lower = dict.fromkeys((variable.extent - 1, 1))
            samples = [survey.record(resize(survey.program, variable, extent)) for extent in lower]
            if variable.extent > 3 and samples[-1] is None:  # one element left nothing to compute
                survey.record(resize(survey.program, variable, 2))


def vary_extents(survey: Survey) -> None:
    """Try a few extents along each axis, and many more along an axis on which one passes."""
    for program, variable in _ways_to_grow(survey, survey.program):
        own = variable.extent
        glance: tuple[int, ...]
        scan: tuple[int, ...]
        glance, scan = (_QUICK_GLANCE, _QUICK_SCAN) if survey.few else (_GLANCE, _SCAN)
        if own > 1:  # the threshold may be a residue: see the next few, and round numbers above
            above = 1 << own.bit_length()
            glance = (
                (own + 1, above) if survey.few else (*range(own + 1, own + 4), above, 2 * own + 1, 2 * above)
            )
            glance += tuple(extent for extent in _GLANCE[: 2 if survey.few else None] if extent > own)
            scan = (
                *(extent for extent in scan if extent > own),
                *range(own + 4, own + (4 if survey.few else 17)),
            )
        glance = tuple(dict.fromkeys(glance))
        samples = {at: survey.record(resize(program, variable, at)) for at in glance if at != own}
        passing = {at: sample for at, sample in samples.items() if sample and not sample.failed}
        if passing and _fails_in_step(survey, program, variable, min(passing)):
            for sample in passing.values():
                sample.untied = True
        elif passing:
            for extent in dict.fromkeys(scan):
                if extent != own and extent not in glance:
                    survey.record(resize(program, variable, extent))


def vary_together(survey: Survey, conditions: Sequence[Condition]) -> None:
    """If extents are bounded from above, grow two at once: the fault may lie in how they compare."""
    program = survey.program
    if not any(
        is_ceiling(each) and each.fact.kind not in ("rank", "attribute", "item") for each in conditions
    ):
        return

    def passes_alone(variable: FreeExtent) -> bool:
        return survey.fails(resize(program, variable, 2 * variable.extent + 1)) is not True

    bounded = [variable for variable in _variables(survey, program) if not variable.numbers]
    for one, other in islice(combinations(filter(passes_alone, bounded), 2), _PAIRS):
        for more in (one.extent + 1, 7):
            grown = resize(resize(program, one, one.extent + more), other, other.extent + more)
            if not ((sample := survey.record(grown)) and sample.failed):
                break


def _fails_in_step(survey: Survey, program: Program, variable: FreeExtent, extent: int) -> bool:
    """Whether a passing extent fails when the other operands get it too, so that none is broadcast."""
    shapes = {name: tensor.shape for name, tensor in program.inputs.items()}
    places = {axis - len(shapes[name]) for name, axis in variable.axes}
    others = tuple(
        (name, axis)
        for name, axis in free_axes(program)
        if axis - len(shapes[name]) in places
        and shapes[name][axis] == variable.extent == 1
        and (name, axis) not in variable.axes
    )
    if not others:
        return False
    sample = survey.record(resize(program, replace(variable, axes=variable.axes + others), extent))
    return sample is not None and sample.failed


def challenge(survey: Survey, conditions: Sequence[Condition]) -> None:
    """Grow the nearest passing cases along other axes. If one then fails, the trigger is a product."""
    for condition in conditions:
        near = survey.nearest_pass(condition, conditions)
        if near is None or condition.fact.kind not in ("role", "extent", "product", *SIZES):
            continue
        if type(near.value(condition.fact)) is not int or condition.test not in (">=", "<="):
            continue
        _untie(survey, survey.nearest_failure(condition).program, near.program)
        for program, variable in _ways_to_grow(survey, near.program):
            if not variable.numbers and (variable.extent < 8 or not survey.few):
                sample = survey.record(resize(program, variable, 2 * variable.extent))
                if sample and sample.failed and is_ceiling(condition) and sample.misses(condition):
                    survey.unbounded.add(condition.fact)  # or the ceiling would be chased upwards
                    break


def _untie(survey: Survey, failing: Program, passing: Program) -> None:
    """Where several extents changed together between these two, change each without the others."""
    ranks = [{name: len(tensor.shape) for name, tensor in each.inputs.items()} for each in (failing, passing)]
    if ranks[0] == ranks[1] and any(map(roles.has_named_extents, failing.nodes)):
        for variable in _variables(survey, failing, apart=True):
            name, axis = variable.axes[0]
            if (extent := passing.inputs[name].shape[axis]) != failing.inputs[name].shape[axis]:
                survey.record(resize(failing, variable, extent))


def give_room(survey: Survey, conditions: Sequence[Condition]) -> None:
    """Repeat on more elements the passing cases that support a condition, in case they passed by luck."""
    tried = []
    for condition in conditions:
        resting = [
            sample
            for sample in survey.samples
            if not sample.failed and not sample.of_values and sample.breaks(condition)
        ]
        near = survey.nearest_pass(condition, conditions)
        for sample in list(dict.fromkeys([near, *resting]))[: 1 if survey.few else 3]:
            if sample in survey.samples and not sample.of_values:
                grown = survey.judge(roomy(survey, sample.program))
                if grown and not grown.failed and survey.always_masked(grown.program):
                    survey.samples.remove(sample)
                elif grown is not None and grown.breaks(condition):
                    tried.append((sample, grown))
    # Where room makes everything fail, it is another fault that room brings on.
    if not all(grown.failed for _, grown in tried):
        for sample, grown in tried:
            if grown.failed and sample in survey.samples:
                survey.samples.remove(sample)
            survey.samples.append(grown)


def tighten(survey: Survey, condition: Condition) -> None:
    """Bisect between the last extent that fails and the first that passes."""
    fact, edge = condition.fact, survey.nearest_failure(condition)
    if condition.modulus > 1:
        _test_residue(survey, condition)
        return
    near = survey.nearest_pass(condition, survey.conditions())
    if near is None or condition.test not in (">=", "<="):
        return
    if fact.kind == "attribute" and {type(each.value(fact)) for each in (edge, near)} == {float}:
        _tighten_fraction(survey, fact, edge, near.value(fact))
    if type(near.value(fact)) is not int:
        return
    if type(edge.value(fact)) is not int or abs(edge.value(fact) - near.value(fact)) < 2:
        return
    if variable := _mover(survey, edge, fact):
        failing = variable.extent
        passing = near.value(fact) * failing // max(edge.value(fact), 1)
        while abs(failing - passing) > 1:
            middle = (failing + passing) // 2
            sample = survey.record(resize(edge.program, variable, middle))
            failing, passing = (middle, passing) if sample and sample.failed else (failing, middle)


def _tighten_fraction(survey: Survey, fact: Fact, edge: Observation, passing: float) -> None:
    """Bisect a float attribute. The first try is close to the value that passes, which is often the limit."""
    failing = edge.value(fact)
    for share in (0.001, *[0.5] * (2 if survey.few else 5)):
        middle = float(f"{passing + share * (failing - passing):.4g}")
        if middle in (passing, failing):
            return
        sample = survey.record(edits.with_setting(edge.program, fact.node, fact.arg, middle))
        if sample and sample.failed and share < 0.5:
            return
        failing, passing = (middle, passing) if sample and sample.failed else (failing, middle)


def _mover(survey: Survey, sample: Observation, fact: Fact) -> FreeExtent | None:
    """The longest free extent that changes the value of a fact."""
    program = sample.program
    for variable in sorted(_variables(survey, program), key=lambda variable: -variable.extent):
        if Observation(resize(program, variable, variable.extent + 1), True).value(fact) != sample.value(
            fact
        ):
            return variable
    return None


def _test_residue(survey: Survey, condition: Condition) -> None:
    """Does a residue fail below the smallest case too? And is the true modulus a multiple of this one?"""
    base, modulus = survey.samples[0], condition.modulus
    own = base.value(condition.fact)
    variable = _mover(survey, base, condition.fact)
    if variable is None or variable.extent != own:
        return

    def fails(extent: int) -> bool:
        sample = survey.record(resize(base.program, variable, extent))
        return sample is not None and sample.failed

    if below := next(filter(condition.admits, range(own - 1, 1, -1)), None):
        fails(below)
    if condition.test == "!=":
        while modulus < own and fails(((own // modulus + 1) | 1) * modulus):  # the next odd multiple
            modulus *= 2
