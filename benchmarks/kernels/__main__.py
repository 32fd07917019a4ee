"""How many of the bank's faults each check finds, and how many sound twins it fails.

python -m benchmarks.kernels                       # in Triton's interpreter
python -m benchmarks.kernels --device cuda --jobs 8 blind gpu/race_column_sum
"""

import argparse
import contextlib
import json
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

_BANK = Path(__file__).parent
_PEERS = ("example", "kernelbench", "backendbench")
_FORKS = multiprocessing.get_context("forkserver")


def peer(name, path, _):
    """Whether the check fails the file, and a remark. A faulty kernel may kill the check's process."""
    from . import peers

    with ProcessPoolExecutor(1, _FORKS) as child:
        try:
            return not child.submit(getattr(peers, name), str(path)).result(), ""
        except Exception as error:
            return True, f"{type(error).__name__}: {error}"[:300]


def opvet(_, path, arguments):
    """Whether `opvet kernel` fails the file, or None if it could not check it, and a remark."""
    out, began = path.with_suffix(""), time.monotonic()
    seconds = arguments.twin_time or arguments.time if path.parent.name == "sound" else arguments.time
    command = [sys.executable, "-m", "opvet", "kernel", path, "--time", str(seconds), "--out", out]
    with path.with_suffix(".log").open("w") as log:
        process = subprocess.Popen(command, stdout=log, stderr=log, start_new_session=True)
    try:
        while process.poll() is None and not (arguments.first and _faults(_report(out))):
            time.sleep(0.2)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    status, report = process.wait(), _report(out)
    counts = ", ".join(f"{count} {verdict}" for verdict, count in report.get("counts", {}).items() if count)
    triggers = "".join(
        f"; {each['verdict']}: {each['trigger'] or each['ops']}" for each in _faults(report)[:1]
    )
    failed = True if _faults(report) else {0: False, 1: True}.get(status)
    return failed, f"{time.monotonic() - began:.0f} s; {counts}{triggers}"


def _report(out):
    with contextlib.suppress(OSError, ValueError):
        return json.loads((out / "report.json").read_text())
    return {}


def _faults(report):
    return [each for each in report.get("findings", ()) if each["verdict"] in ("wrong", "crash")]


def copies(names, kinds, folder):
    """Write each kernel, and its twin, to `folder/SET/KIND/`."""
    files = [
        file for name in names for file in sorted((_BANK / name).glob("[!_]*.py")) or [_BANK / f"{name}.py"]
    ]
    for kind in kinds:
        for file in files:
            source, path = file.read_text(), folder / file.parent.name / kind / file.name
            assert "\nFAULTY = True\n" in source, f"{file} has no twin"
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(source.replace("\nFAULTY = True\n", f"\nFAULTY = {kind == 'faulty'}\n"))
            yield path


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "sets", nargs="*", help="sets, or single kernels; by default, all that the device shows"
    )
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--time", type=float, default=25, help="opvet's seconds for a kernel")
    parser.add_argument("--twin-time", type=float, help="for a sound twin, if that is to differ")
    parser.add_argument("--first", action="store_true", help="stop opvet at its first finding")
    parser.add_argument("--checks", default=",".join((*_PEERS, "opvet")))
    parser.add_argument("--kinds", default="faulty,sound")
    parser.add_argument("--out", type=Path, help="keep opvet's runs and logs here")
    arguments = parser.parse_args()
    on_cpu = arguments.device == "cpu"
    if on_cpu:
        os.environ.update(TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="")
    _FORKS.set_forkserver_preload(
        ["benchmarks.kernels.peers", "triton", "torch.fx.experimental.symbolic_shapes"]
    )
    names = arguments.sets or [
        name for name in ("blind", "tuned", "gpu")[: 3 - on_cpu] if (_BANK / name).is_dir()
    ]

    def run(check, path):
        failed, remark = (opvet if check == "opvet" else peer)(check, path, arguments)
        word = {True: "fails", False: "passes", None: "UNCHECKED"}[failed]
        print(f"{check:13}{path.parts[-3]:6}{path.parent.name:7}{path.stem:40}{word:10}{remark}", flush=True)
        return (check, path.parts[-3]), path.parent.name, failed

    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(arguments.jobs) as jobs:
        paths = list(copies(names, arguments.kinds.split(","), arguments.out or Path(scratch)))
        started = [jobs.submit(run, check, path) for check in arguments.checks.split(",") for path in paths]
        results = [each.result() for each in started]
    return summarise(results)


def summarise(results):
    """Print the table. The status is 1 unless opvet finds 95% of the faults and passes every twin."""
    print(f"\n{'Check':13}{'Set':6}{'Faults found':>14}{'Twins failed':>14}{'Unchecked':>11}")
    for row in dict.fromkeys(row for row, _, _ in results):
        own = [(kind, failed) for each, kind, failed in results if each == row]
        sizes = Counter(kind for kind, _ in own)
        shares = "".join(
            f"{own.count((kind, True))} of {sizes[kind]}".rjust(14) for kind in ("faulty", "sound")
        )
        print(f"{row[0]:13}{row[1]:6}{shares}{sum(failed is None for _, failed in own):11}")
    ours = Counter((kind, failed) for (check, _), kind, failed in results if check == "opvet")
    missed = ours["faulty", False] + ours["faulty", None]
    return int(19 * missed > ours["faulty", True] or ours["sound", True] + ours["sound", None] > 0)


if __name__ == "__main__":
    sys.exit(main())
