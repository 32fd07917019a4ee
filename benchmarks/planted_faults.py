"""How many planted faults a blind `opvet sweep -b torch:cpu` finds, beside OpInfo's own inputs.

    python -m benchmarks.planted_faults                  # the faults of benchmarks/planted, 300 s each side
    python -m benchmarks.planted_faults held_out          # its faults that are never tuned on: counts only
    python -m benchmarks.planted_faults allowed           # its allowed variants: none may be `wrong`
    python -m benchmarks.planted_faults founding --seed 1    # those of tests/planted, 120 s

Run it from the repository's root. A finding is credited to a plant if its repro passes with no plant and
fails with that one alone. The exit status is 1 if a target is missed.
"""

from __future__ import annotations

import argparse
import contextlib
import io
import json
import multiprocessing
import os
import resource
import runpy
import shutil
import sys
import tempfile
import time
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from . import planted
from .cost import Cost, measure

_TESTS = Path(__file__).resolve().parents[1] / "tests"
_FOUNDING_PRELOAD = f"""import os, sys
sys.path.insert(0, {str(_TESTS)!r})
import planted
planted.install(*(name for name in os.environ["PLANTS"].split(",") if name != "none"))
"""
_TARGET = 0.9
_MARKS = (5, 10, 30, 60, 120)  # seconds


def _forked(function: Callable[..., Any], *args: Any) -> Any:
    """A plant lasts as long as its process. The result is None if the process dies."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=lambda: sender.send(function(*args)))
    process.start()
    sender.close()
    try:
        return receiver.recv()
    except EOFError:
        return None
    finally:
        process.join()


def _repro_status(repro: Path, plants: str, log: str = "") -> object:
    os.environ.update(PLANTS=plants, PLANTS_LOG=log)
    sys.argv = [str(repro)]
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        try:
            runpy.run_path(str(repro), run_name="__main__")
        except SystemExit as stop:
            return stop.code or 0
        except Exception:
            return 2
    return 0


def _fails(repro: Path, plants: str, log: str = "") -> bool:
    return _forked(_repro_status, repro, plants, log) in (1, None)


def _first_culprit(repro: Path, names: Sequence[str]) -> list[str]:
    """By halving, which takes fewer runs than trying each."""
    if len(names) == 1:
        return [name for name in names if _fails(repro, name)]
    first, second = names[: len(names) // 2], names[len(names) // 2 :]
    return _first_culprit(repro, first if _fails(repro, ",".join(first)) else second)


def _culprits(repro: Path, names: Sequence[str], logs: bool) -> list[str]:
    """The plants that make a repro fail, each alone. None do if it fails without any."""
    if _fails(repro, "none"):
        return []
    if not logs:
        return _first_culprit(repro, names)
    with tempfile.NamedTemporaryFile("r") as log:
        _fails(repro, ",".join(names), log.name)
        names = sorted(set(log.read().split()))
    return [name for name in names if _fails(repro, name)]


def _serious(run: Path) -> list[dict[str, Any]]:
    report = run / "report.json"
    findings = json.loads(report.read_text())["findings"] if report.exists() else []
    return [finding for finding in findings if finding["verdict"] != "imprecise" and finding["repro"]]


def _sweep(
    names: Sequence[str], preload: Path, arguments: argparse.Namespace
) -> tuple[dict[str, list[str]], dict[str, float]]:
    """By plant: the triggers of its `wrong` and `crash` findings, and the second at which the first was out.

    Each finding counts once.
    """
    with tempfile.TemporaryDirectory() as scratch:
        run, logs = arguments.out or Path(scratch, "run"), preload == planted.PRELOAD
        sightings: dict[Path, float] = {}  # a finding's folder is replaced once it is shrunk
        written = [0]

        def keep_new_findings(seconds: float, _: int) -> None:
            with contextlib.suppress(OSError):
                if (changed := (run / "report.json").stat().st_mtime_ns) != written[0]:
                    written[0] = changed
                    for finding in _serious(run):
                        if (copy := Path(scratch, finding["id"], "repro.py")) not in sightings:
                            shutil.copytree(run / finding["folder"], copy.parent, dirs_exist_ok=True)
                            sightings[copy] = seconds

        if (run / "report.json").exists():
            sys.exit(f"{run} holds an earlier run, whose findings would count as the first.")
        options = ["--time", f"{arguments.time:g}", "--seed", str(arguments.seed), "--out", run]
        command = [sys.executable, "-m", "opvet", "sweep", "-b", "torch:cpu", "--preload", preload, *options]
        cost = measure(command, env={"PLANTS": ",".join(names)}, on_look=keep_new_findings)
        if cost.status not in (0, 1):
            sys.exit(cost.output)
        counts = json.loads((run / "report.json").read_text())["counts"]
        print(f"opvet sweep, seed {arguments.seed}: {sum(counts.values()):,} cases, {cost}, {counts}")

        found: dict[str, list[str]] = {name: [] for name in names}
        blamed = [(_culprits(run / each["repro"], names, logs), each) for each in _serious(run)]
        for culprits, finding in sorted(blamed, key=lambda pair: len(pair[0])):
            if culprits:
                name = min(culprits, key=lambda name: len(found[name]))
                found[name].append(f"{finding['id']}: {finding['trigger']}")
        print(
            f"{sum(not culprits for culprits, _ in blamed)} of {len(blamed)} findings come from no one plant"
        )
        led = {name for culprits, _ in blamed for name in culprits}
        variants = (each for _, finding in blamed for each in finding.get("variants", ()) if each["repro"])
        causes = (_culprits(run / each["repro"], names, logs) for each in variants)
        hidden = {name for culprits in causes if led.isdisjoint(culprits) for name in culprits}
        print(f"{len(hidden)} plants show only in a variant of another finding, and count as missed")
        first = {name: arguments.time for name in names if found[name]}
        for repro, seconds in sightings.items():
            for name in first.keys() & _culprits(repro, names, logs):
                first[name] = min(first[name], seconds)
    return found, first


def _opinfo_calls() -> Iterator[Callable[[], Any]]:
    """Every sample in every dtype, float32 first: as it is, not contiguous, and backward."""
    from torch.testing._internal.common_methods_invocations import op_db

    def call(op: Any, sample: Any, backward: bool) -> Any:
        torch.manual_seed(0)
        result = op(sample.input, *sample.args, **sample.kwargs)
        if not backward:
            return result
        leaves = torch.utils._pytree.tree_leaves
        outputs = [x for x in leaves(result) if getattr(x, "requires_grad", False)]
        inputs = [
            x
            for x in leaves((sample.input, sample.args, sample.kwargs))
            if getattr(x, "requires_grad", False)
        ]
        return torch.autograd.grad(outputs, inputs, list(map(torch.randn_like, outputs)), allow_unused=True)

    floats = (torch.float32, torch.float16, torch.bfloat16, torch.float64)
    others = (torch.int64, torch.int32, torch.uint8, torch.int8, torch.bool, torch.int16, torch.complex64)
    for dtype in (floats[0], *others[:1], *floats[1:], *others[1:]):
        for op in op_db:
            if not op.supports_dtype(dtype, "cpu") or "empty" in op.name:
                continue
            backward = op.supports_autograd and dtype in op.supported_backward_dtypes("cpu")
            with contextlib.suppress(Exception):  # some samples need a library that is not installed
                torch.manual_seed(0)
                # `sample_inputs` would also search the stack for a running test, which takes far longer.
                for sample in op.sample_inputs_func(op, "cpu", dtype, backward):
                    for form in (sample, sample.noncontiguous()):
                        for differentiate in (False, True)[: 1 + backward]:
                            yield lambda op=op, form=form, grad=differentiate: call(op, form, grad)


def _opinfo(entries: Sequence[planted.Entry], seconds: float) -> tuple[dict[str, float], str]:
    """The second at which each plant first made `assert_close` fail, and what the search took.

    PyTorch is imported already, which spares it the seconds that opvet's command pays for that.
    """
    started, met, found = time.monotonic(), set(), {}
    armed = [False]

    def watched(entry: planted.Entry) -> planted.Entry:
        def behaviour(call: Any) -> Any:
            met.add(entry.name)
            return entry.behaviour(call)

        return replace(entry, when=lambda call: armed[0] and entry.when(call), behaviour=behaviour)

    for entry in entries:
        watched(entry).install()
    warnings.simplefilter("ignore")
    calls, extent = 0, "all that it has"
    for call in _opinfo_calls():
        calls += 1
        met.clear()
        with contextlib.suppress(Exception):  # a call that raises shows no wrong result
            try:
                armed[0] = True
                actual = call()
            finally:
                armed[0] = False
            if not met <= found.keys():
                try:
                    torch.testing.assert_close(actual, call(), equal_nan=True)
                except AssertionError:
                    found = dict.fromkeys(met, time.monotonic() - started) | found
        if time.monotonic() > started + seconds:
            extent = "until the time ran out"
            break
    cost = Cost(time.process_time(), peak=1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
    return found, f"{calls:,} calls, {extent}, {cost}"


def _race(
    entries: Sequence[planted.Entry], arguments: argparse.Namespace
) -> tuple[dict[str, list[str]], dict[str, float]]:
    """Prints how many each side found against time. Gives opvet's findings and OpInfo's seconds, by plant."""
    found, first = _sweep([entry.name for entry in entries], planted.PRELOAD, arguments)
    by_opinfo: dict[str, float] = {}
    if not arguments.alone:
        by_opinfo, effort = _forked(_opinfo, entries, arguments.time)
        print(f"OpInfo: {effort}")
    marks = [*(mark for mark in _MARKS if mark < arguments.time), arguments.time]
    print(f"\n{'found by second':18}{'first':>7}" + "".join(f"{mark:6g}" for mark in marks))
    for side, times in (("opvet", first), ("OpInfo", by_opinfo))[: 1 if arguments.alone else None]:
        counts = (sum(seconds <= mark for seconds in times.values()) for mark in marks)
        print(f"{side:18}{min(times.values(), default=0):7.1f}" + "".join(f"{count:6}" for count in counts))
    return found, by_opinfo


def _faults(arguments: argparse.Namespace) -> bool:
    found, by_opinfo = _race(planted.FAULTS, arguments)
    kinds = Counter(entry.kind for entry in planted.FAULTS)
    print(f"\n{'kind of trigger':18}{'planted':>8}{'opvet':>7}{'OpInfo':>8}  missed by opvet")
    for kind in (*kinds, "all"):
        names = [entry.name for entry in planted.FAULTS if kind in (entry.kind, "all")]
        missed = [name for name in names if not found[name]]
        peer = "-" if arguments.alone else len(by_opinfo.keys() & names)
        listed = "" if kind == "all" else ", ".join(missed)
        print(f"{kind:18}{len(names):8}{len(names) - len(missed):7}{peer:>8}  {listed}")
    findings, faults = sum(map(len, found.values())), sum(map(bool, found.values()))
    print(f"{findings} findings for them: {findings / max(faults, 1):.2f} for each found fault")
    return faults >= _TARGET * len(found)


def _held_out(arguments: argparse.Namespace) -> bool:
    """Counts only, not even by kind of trigger, which would tell where to tune. There is no target."""
    found, by_opinfo = _race(planted.HELD_OUT, arguments)
    counts = [len(findings) for findings in found.values() if findings]
    peer = "" if arguments.alone else f", OpInfo {len(by_opinfo)}"
    print(f"\nOf {len(found)} held-out faults opvet found {len(counts)}{peer}")
    if counts:
        each = sum(counts) / len(counts)
        print(f"{sum(counts)} findings for them: {each:.2f} for each found fault, at most {max(counts)}")
    if arguments.names:
        for name, findings in found.items():
            print(f"{name:44}{'; '.join(findings) or 'missed'}")
    return True


def _allowed(arguments: argparse.Namespace) -> bool:
    found, _ = _sweep([entry.name for entry in planted.ALLOWED], planted.PRELOAD, arguments)
    for name, findings in found.items():
        print(f"{name:36}{'; '.join(findings) or 'not accused'}")
    return not any(found.values())


def _founding(arguments: argparse.Namespace) -> bool:
    """One depthwise fault hides the other, so odd seeds plant the hidden one."""
    left_out = ("depthwise_first_channels", "depthwise_bias_alone")[arguments.seed % 2]
    names = [
        name for name in runpy.run_path(str(_TESTS / "planted/__init__.py"))["FOUNDING"] if name != left_out
    ]
    with tempfile.TemporaryDirectory() as folder:
        preload = Path(folder) / "founding.py"
        preload.write_text(_FOUNDING_PRELOAD)
        found, _ = _sweep(names, preload, arguments)
    for name, findings in found.items():
        print(f"{name:28}{len(findings)}  {'; '.join(findings)}")
    return all(found.values())


def main() -> int:
    sets = {"faults": _faults, "held_out": _held_out, "allowed": _allowed, "founding": _founding}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("plants", nargs="?", choices=sets, default="faults")
    parser.add_argument("--time", type=float, help="seconds; default 300, or 120 for founding")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, help="the run's folder")
    parser.add_argument("--alone", action="store_true", help="leave OpInfo out")
    parser.add_argument("--names", action="store_true", help="name the held-out faults, which spoils them")
    arguments = parser.parse_args()
    arguments.time = arguments.time or (120 if arguments.plants == "founding" else 300)
    torch.set_num_threads(1)
    return 0 if sets[arguments.plants](arguments) else 1


if __name__ == "__main__":
    sys.exit(main())
