"""How many of the hunt's ONNX faults `repair` fixes.

    python -m benchmarks.repair                      # all three runtimes
    python -m benchmarks.repair openvino topk-ties   # or some faults of one

A fault counts as fixed if `repair` exits 0, a separate `verify` of the written file does too, and the file
gives the hunt's expected value on the backend. All runs of one runtime share a warm worker. Findings are not
shrunk unless `--diagnose` is given, so without it no remedy is tried across a trigger.
"""

from __future__ import annotations

import argparse
import importlib
import tempfile
import time
from collections import Counter
from pathlib import Path
from unittest import mock

import onnx

from opvet._backends import BackendSpec, Worker
from opvet._backends.check import Checker
from opvet._commands.repair import repair
from opvet._commands.verify import verify
from opvet._errors import UsageError
from opvet._session import session

OPTIONS = {"onnxruntime": {}, "openvino": {"INFERENCE_PRECISION_HINT": "f32"}, "tinygrad": {}}


def score(worker: Worker, model: onnx.ModelProto, inputs: dict, is_right) -> tuple[str, str]:
    """The result of repairing one model, and the remedies or the reason."""
    stop = Checker.close

    def close(checker: Checker) -> None:
        with mock.patch.object(worker, "stop"):
            stop(checker)

    with (
        tempfile.TemporaryDirectory() as folder,
        # Sessions borrow the worker, and leave it running.
        mock.patch.object(session, "Worker", lambda *_: worker),
        mock.patch.object(session.Session, "_cancel"),
        mock.patch.object(Checker, "close", close),
    ):
        source, fixed = Path(folder, "model.onnx"), Path(folder, "fixed.onnx")
        onnx.save(model, source)

        def gives_the_right_value(path: Path) -> bool:
            outputs = [each.name for each in model.graph.output]
            case = {"model": str(path), "inputs": list(inputs.items()), "outputs": outputs}
            reply = worker.ask({"do": "run", "case": case}, 60)
            return reply.ran and is_right(*reply.results)

        try:
            report = repair(source, fixed, inputs, {}, session.Settings(worker.spec, out=Path(folder, "a")))
        except UsageError as error:
            return "not fixed", str(error)
        section = report.details["repair"]
        remedies = "; ".join(each["remedy"] for each in section.get("rewrites", ()))
        if report.exit_status:
            return "not fixed", " ".join([remedies, *section.get("remaining", ()), report.shortfall]).strip()
        if verify(fixed, inputs, {}, session.Settings(worker.spec, out=Path(folder, "b"))).exit_status:
            return "FALSE CLAIM", remedies
        if not remedies:
            return "not there" if gives_the_right_value(source) else "not found", ""
        return "fixed" if gives_the_right_value(fixed) else "OTHER VALUE", remedies


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.repair", description=__doc__)
    parser.add_argument("runtime", nargs="?", choices=OPTIONS)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--diagnose", action="store_true")
    arguments = parser.parse_args()
    if not arguments.diagnose:
        mock.patch("opvet._commands.verify._diagnose").start()
    results: Counter[str] = Counter()
    for runtime in [arguments.runtime] if arguments.runtime else OPTIONS:
        faults = importlib.import_module(f"hunt.{runtime}").FAULTS
        with Worker(BackendSpec.parse(runtime, options=OPTIONS[runtime])) as worker:
            for name in arguments.names or faults:
                fault, started = faults[name], time.monotonic()
                result, words = score(worker, fault.model(), fault.inputs(), fault.is_right)
                results[result] += 1
                print(
                    f"{runtime:12}{name:28}{result:12}{time.monotonic() - started:5.1f} s  {words}",
                    flush=True,
                )
    present = results.total() - results["not there"]  # some faults need a kind of processor
    print(f"Fixed {results['fixed']} of {present}: {dict(results)}")
    return int(results["fixed"] < 0.9 * present or bool(results["FALSE CLAIM"] + results["OTHER VALUE"]))


if __name__ == "__main__":
    raise SystemExit(main())
