"""A lowered program, run by a program with the flags of `executor_runner`: here, or behind a shell.

A repro holds this file's text from its first import on.
"""

import base64
import io
import math
import pathlib
import re
import shlex
import subprocess
import tarfile
import tempfile
from typing import Any

import torch

Ending = tuple[int, str, dict[str, bytes]]  # exit status, what it printed, the files that it wrote
# `executor_runner` aborts on every error status, and only its log names the status.
ABORTED = (-6, 134, 3, 0xC0000409)  # SIGABRT, the same from a shell, and the two codes of Windows
# A line of that log, or of the C or C++ library when it ends a process.
EXPLAINED = re.compile(r"executorch:|terminat|assert|corrupt|free\(\)|alloc|smashing", re.IGNORECASE)


def run_here(command: list[str], files: dict[str, bytes]) -> Ending:
    """Run a command in a new folder that holds these files."""
    with tempfile.TemporaryDirectory() as folder:
        for name, data in files.items():
            pathlib.Path(folder, name).write_bytes(data)
        done = subprocess.run(command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
        written = {path.name: path.read_bytes() for path in pathlib.Path(folder).glob("out-*.bin")}
    return done.returncode, done.stdout.decode(errors="replace"), written


def run_behind(shell: list[str], command: list[str], files: dict[str, bytes]) -> Ending:
    """Like `run_here`, but through a remote shell. The files travel as text on its standard streams."""
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w", format=tarfile.USTAR_FORMAT) as archive:
        for name, data in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    script = (
        'd=$(mktemp -d) && cd "$d" || exit; '
        f"base64 -d | tar -xof - && {{ {shlex.join(command)} >out.log 2>&1; echo $? >out.status; "
        'echo ARCHIVE; tar -cf - out* | base64; }; cd / && rm -r "$d"'
    )
    done = subprocess.run([*shell, script], input=base64.encodebytes(packed.getvalue()), capture_output=True)
    try:
        with tarfile.open(
            fileobj=io.BytesIO(base64.b64decode(done.stdout.partition(b"ARCHIVE")[2]))
        ) as archive:
            streams = {member.name: archive.extractfile(member) for member in archive}
            written = {name: stream.read() for name, stream in streams.items() if stream}
        return int(written["out.status"]), written["out.log"].decode(errors="replace"), written
    except (tarfile.TarError, ValueError, KeyError):  # a lost connection is no fault of the kernel's
        said = done.stderr.decode(errors="replace").strip()[-300:] or f"exit status {done.returncode}"
        raise ConnectionError(f"`{shlex.join(shell)}` brought no results back: {said}") from None


def in_memory_order(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor.is_contiguous() else tensor.permute(0, 2, 3, 1)  # channels-last is the only other


def execute(program: Any, arguments: list[Any], runner: str, shell: list[str]) -> list[torch.Tensor]:
    values = [node.meta["val"] for node in program.exported_program().graph.output_node().args[0]]
    plan = program.executorch_program.execution_plan[0]
    forms = [plan.values[index].val for index in (*plan.inputs, *plan.outputs)]
    if any(getattr(getattr(form, "shape_dynamism", None), "name", "") != "STATIC" for form in forms):
        raise NotImplementedError("a runner takes and gives only tensors of fixed shape")
    files = {
        f"in-{place}.bin": in_memory_order(tensor).flatten().view(torch.uint8).numpy().tobytes()
        for place, tensor in enumerate(arguments)
    }
    command = [runner, "--model_path=model.pte", f"--inputs={','.join(files)}", "--output_file=out"]
    files["model.pte"] = program.buffer
    status, said, written = run_behind(shell, command, files) if shell else run_here(command, files)
    if status in ABORTED and not EXPLAINED.search(said):
        raise NotImplementedError(
            "the runner stopped without saying why, as it does on a missing kernel or dtype. "
            "Build it with -DEXECUTORCH_ENABLE_LOGGING=ON to tell its refusals from its faults"
        )
    if status:
        raise RuntimeError(
            f"the runner ended with status {status}: {' '.join(said.splitlines()[-6:])[-900:]}"
        )
    outputs = []
    for place, (form, value) in enumerate(zip(forms[len(plan.inputs) :], values[-len(plan.outputs) :])):
        if f"out-{place}.bin" not in written:
            raise NotImplementedError("the runner wrote no output file. Does it take --output_file?")
        data = written[f"out-{place}.bin"]
        flat = (
            torch.frombuffer(bytearray(data), dtype=value.dtype)
            if data
            else torch.empty(0, dtype=value.dtype)
        )
        order = list(form.dim_order)
        if len(flat) == math.prod(form.sizes):  # otherwise it is left flat, and so has the wrong shape
            flat = flat.view([form.sizes[axis] for axis in order]).permute(
                [order.index(a) for a in sorted(order)]
            )
        outputs.append(flat)
    return outputs
