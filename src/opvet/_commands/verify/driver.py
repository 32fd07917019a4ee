"""What `verify` does for those who come from `migraphx-driver verify`, on any ONNX backend."""

from __future__ import annotations

from dataclasses import replace

from ..._dialects import Model
from ..._errors import InvalidProgram, UsageError
from ..._judge import Outcome, Verdict
from ..._models import DriverOptions, MigraphxModel, Recorded
from ..._program import Program
from ..._report.issue import DRIVER_FILE
from ..._session.session import Session
from . import figures


def prepared(session: Session, model: Model, conversions: tuple[str, ...]) -> Model:
    """The model that is to be checked: converted, or on MIGraphX itself with its own instructions."""
    if model.later:
        model = replace(model, later=[prepared(session, call, conversions) for call in model.later])
    if isinstance(model, MigraphxModel):
        conversions += model.conversions
        if model.native and session.settings.backend.name == "migraphx":
            model = replace(model, original=model.native)
    if not conversions:
        return model
    from ..._dialects.onnx.conversion import converted

    def accepts(program: Program) -> bool:
        return session.checker.check(program).verdict is not Verdict.UNSUPPORTED

    session.progress("converting the model")
    try:
        return replace(converted(model, conversions, accepts), caller=None)
    except InvalidProgram as error:
        raise UsageError(f"The model cannot be converted: {error}. Leave --{conversions[0]} out.") from error


def conclude(session: Session, model: Model, whole: Outcome, options: DriverOptions) -> None:
    """Add the outputs' figures to the report, and a MIGraphX program to each finding of one."""
    # The outputs of a recorded program have no names that its author would know.
    if not isinstance(model, Recorded) and (found := figures.figures(whole)):
        session.details["model"]["outputs"] = [each.stored() for each in found]
        for_the_driver = options.flags or session.settings.backend.name == "migraphx"
        narrow = session.details["model"].get("precision")
        lines = figures.lines(
            found, whole.verdict, bool(for_the_driver) or isinstance(model, MigraphxModel), bool(narrow)
        )
        # Where the model's types ruin the reference too, the distance from that says nothing.
        session.summary += [] if narrow and narrow["avoided"] else lines[bool(narrow and narrow["faults"]) :]
    if isinstance(model, MigraphxModel):
        from ..._dialects.onnx.migraphx.source import program_source

        for finding in session.finding_set.findings:
            source = program_source(finding.program)
            session.finding_set.amend(finding.id, kernels={**finding.kernels, DRIVER_FILE: source})
