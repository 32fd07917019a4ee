"""Does the adapter say no where it must? One that does not gives passes that checked nothing."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from ...._backends import BackendSpec, Died, Hung, Worker
from ...._backends.check import Checker
from ...._dialects import dialect
from ...._errors import UsageError
from ...._judge import Verdict
from ...._program import Node, Ref, Tensor
from . import samples
from .result import Result, State

_HOSTS = ("cpu", "ref", "reference", "host")  # devices that are the fallback, and so have none
_NOWHERE = "opvet_no_such_thing"
# No dense tensor has a kernel for `_coalesce`.
_NO_KERNEL = "def model(x, w):\n    return (torch.ops.aten._coalesce.default(x - w),)\n"
_ON_THE_HOST = "def model(x, w):\n    return (x.cpu() - w.cpu(),)\n"
_HOST_KERNEL = """\
library = torch.library.Library("opvet_check", "FRAGMENT")
if not hasattr(torch.ops.opvet_check, "subtract"):
    library.define("subtract(Tensor x, Tensor w) -> Tensor")
    library.impl("subtract", torch.sub, "CPU")

def model(x, w):
    return (torch.ops.opvet_check.subtract(x, w),)
"""


def _case(name: str) -> dict[str, Any]:
    program = samples.difference(name)
    return dialect(name).encode(program, dialect(name).evaluate(program)) | {"sizes": [24]}


def _ask(worker: Worker, case: Mapping[str, Any]) -> dict[str, Any]:
    try:
        return worker.ask({"do": "run", "case": case}, 2 * worker.describe().patience)
    except (Died, Hung) as error:
        return {"threw": str(error)}


def _declines(checker: Checker, subject: str, case: Mapping[str, Any], harm: str) -> Result:
    reply = _ask(checker.worker, case)
    if "declined" in reply or reply.get("left_out"):
        return Result(f"declines {subject}")
    if "results" in reply:
        return Result(subject, State.FAILED, f"it gave a result, so {harm}")
    error = " ".join(str(reply.get("threw") or reply.get("failed")).split())[:300]
    return Result(subject, State.FAILED, f"it would count as a crash, where it should be declined: {error}")


def decline(checker: Checker) -> Iterator[Result]:
    name = checker.backend.dialect
    if name == "aten":
        case = _case(name) | {"source": _NO_KERNEL}
    else:
        known = samples.difference(name)
        unknown = replace(known, nodes=(replace(known.nodes[0], op="Unheard", variant=_NOWHERE),))
        unknown = replace(unknown, opsets={**known.opsets, _NOWHERE: 1})
        case = dialect(name).encode(unknown, dialect(name).evaluate(known))
    yield _declines(checker, "an operator that no runtime has", case, "it does not run what it is given")
    after = checker.check(samples.difference(name))
    if after.verdict.faulty:
        yield Result("the next case", State.FAILED, after.reason)
    elif after.verdict is Verdict.OK:
        yield Result("runs the next case")


def placement(checker: Checker) -> Iterator[Result]:
    backend, spec = checker.backend, checker.worker.spec
    harm = f"what runs on the CPU would pass for {backend.device}"
    if backend.device.lower().partition(":")[0] in _HOSTS:
        yield Result("the device is the host")
    elif backend.dialect == "onnx":
        join = Node("StringConcat", {"X": Ref("x"), "Y": Ref("x")}, ("y",))
        strings = samples.program("onnx", {"x": Tensor.of(["a", "b"])}, join)
        yield _declines(checker, "strings", dialect("onnx").encode(strings, None), harm)
    elif backend.host_only:
        source = f"def model(x, w):\n    return (torch.ops.{backend.host_only}(x - w),)\n"
        yield _declines(checker, backend.host_only, _case("aten") | {"source": source}, harm)
    elif not backend.fuses:
        yield _declines(checker, "a result on the CPU", _case("aten") | {"source": _ON_THE_HOST}, harm)
        subject = "declines a kernel that only the CPU has"
        if "results" in _ask(checker.worker, _case("aten") | {"source": _HOST_KERNEL}):
            silent = f"the device runs it without a warning, so {harm}. Turn off its fallback if it has one"
            yield Result("CPU fallback", State.WARNING, silent)
        else:
            yield Result(subject)
    yield _refuses(replace(spec, device=_NOWHERE), "an unknown device", "a misspelt one would seem to pass")


def unknown_option(checker: Checker) -> Iterator[Result]:
    spec = checker.worker.spec
    changed = replace(spec, options={**spec.options, _NOWHERE: "1"})
    yield _refuses(changed, "an unknown option", "a misspelt one goes unnoticed")


def _refuses(spec: BackendSpec, what: str, harm: str) -> Result:
    with Worker(spec) as worker:
        try:
            worker.describe()
        except UsageError:
            return Result(f"refuses {what}")
    return Result(what, State.WARNING, f"it is accepted, so {harm}")
