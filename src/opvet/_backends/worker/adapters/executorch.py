"""ExecuTorch: a case is exported, lowered to a delegate, and run in this process or by a runner program."""

from __future__ import annotations

import contextlib
import inspect
import io
import logging
import os
import re
import shlex
import shutil
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib.metadata import version
from typing import Any

import executorch.exir
import numpy as np
import torch
from executorch.runtime import Runtime

from .. import aten_case
from ..cases import AtenCase
from ..contract import Facts, StatedPrecision
from . import aten_export as exporting
from . import executorch_lowering as lowering
from . import executorch_runner as runners
from .executorch_delegates import DELEGATES
from .export_shortcuts import remember_tables

# 0x10 to 0x14 and 0x21: not supported, not implemented, invalid argument or type, no kernel, no memory.
_LACKING = re.compile(
    r"(error|status|failed)\W{0,3}0x:?(1[0-4]|21)\b|not (yet |currently )?(implemented|supported)|unsupported"
    r"|only [\w ]*support|Could not find ShaderInfo"
    r"|unhandled dtype|missing operator|does not support|OUT_OF_(HOST|DEVICE)_MEMORY|bad_alloc",
    re.IGNORECASE,
)
_CHATTER = re.compile(r"cpuinfo|threadpool|verification requested")
_FLATC = 'os.environ["PATH"] += os.pathsep + os.path.dirname(sys.executable)  # for flatc'
_PROBE = "def model(x):\n    y = torch.ops.aten.mul.Tensor(x, x)\n    return (y,)\n"
_LOWERED = """\
def lowered(function, constants=(), dynamic={{}}):  # both give inputs by their places
    def call(*tensors):
        fed = [place for place in range(len(tensors)) if place not in constants]

        class Module(torch.nn.Module):
            def forward(self, *given):
                inputs = {{**dict(zip(fed, given)), **dict(zip(constants, self.buffers()))}}
                return function(*(inputs[place] for place in sorted(inputs)))

        module, shapes = Module(), torch.export.ShapesCollection()
        for place in constants:
            module.register_buffer(f"constant_{{place}}", tensors[place].contiguous())
        arguments = [tensors[place].contiguous() for place in fed]
        for place, tensor in zip(fed, arguments):
            shapes[tensor] = {{
                axis: torch.export.Dim.AUTO(max=2 * tensor.shape[axis] + 3) for axis in dynamic.get(place, ())
            }}
        try:
            exported = torch.export.export(module, tuple(arguments), dynamic_shapes=shapes)
            lax = exir.EdgeCompileConfig(_check_ir_validity=False)
            edge = exir.to_edge_transform_and_lower(exported, partitioner=partitioners(), compile_config=lax)
            program = edge.to_executorch()
        except Exception as error:
            raise NotImplementedError("it does not lower") from error
        if partitioners() and not program.executorch_program.execution_plan[0].delegates:
            raise NotImplementedError("no node is delegated")
        outputs = list({execute})
        signature = program.exported_program().graph_signature
        for name in signature.user_inputs_to_mutate.values():
            tensors[fed[signature.user_inputs.index(name)]].copy_(outputs.pop(0))
        return outputs

    return call"""


@dataclass
class _Loaded:
    case: AtenCase
    tensors: list[torch.Tensor]
    narrowed: Mapping[str, str]
    left_out: Mapping[int, str]
    lowered: lowering.Lowered | None = None  # None for a survey
    texts: dict[str, str] = field(default_factory=dict)
    method: Any = None


class _Log(io.StringIO):
    """Keeps the runtime's log, and also writes it to standard error at once, in case the runtime aborts."""

    def write(self, text: str) -> int:
        os.write(2, text.encode(errors="replace"))
        return super().write(text)


class Backend:
    def __init__(self, device: str, options: Mapping[str, str]) -> None:
        name = device.lower() or "portable"
        if name not in DELEGATES:
            raise ValueError(
                f"ExecuTorch has no delegate {device!r} here. Choose from {', '.join(DELEGATES)}."
            )
        self.delegate, self.options = DELEGATES[name], dict(options)
        known = ["runner", "runner_shell", *["keep"] * self.delegate.keeps, *self.delegate.settings]
        if unknown := [key for key in options if key not in known]:
            raise ValueError(f"it has no option {unknown[0]!r}. Choose from {', '.join(known)}.")
        self.runner, self.shell = _runner(options)
        backends = Runtime.get().backend_registry.registered_backend_names
        if self.delegate.runtime and not self.runner and self.delegate.runtime not in backends:
            raise RuntimeError(
                f"the runtime of ExecuTorch {version('executorch')} here has no {self.delegate.runtime}. "
                "Use a build that has it (--python), a library that registers it (--preload), or an "
                "executor_runner built with it (--option runner=PATH)."
            )
        # ExecuTorch 1.1 looks for its own flatc on the PATH, where it is only in an activated environment.
        own = os.path.join(os.path.dirname(executorch.exir.__file__), os.pardir, "data", "bin")
        if flatc := shutil.which("flatc", path=own):
            os.environ.setdefault("FLATC_EXECUTABLE", flatc)
        warnings.simplefilter("ignore")
        logging.disable(logging.WARNING)
        try:
            self._partitioning(options)["partitioners"]()
        except (ImportError, AttributeError) as error:
            raise RuntimeError(
                f"ExecuTorch {version('executorch')} cannot lower to {name} with these options: {error}. "
                "Check them, and that this release and the delegate's own packages are installed."
            ) from None
        remember_tables()
        self._lowered = exporting.Recent[lowering.Lowered](lambda lowered: len(lowered.program.buffer))
        if self.runner or name not in ("portable", "xnnpack"):
            self._try_out()

    def _try_out(self) -> None:
        """Run one multiplication. Without its device, a delegate would seem to crash on every case."""
        case = AtenCase(
            source=_PROBE,
            inputs=[{"name": "x", "values": np.ones(4, np.float32)}],
            results=[0],
            backward=False,
            ops=(),
            fallback=True,
            poison=0,
            sizes=(),
            want_kernel=False,
        )
        try:
            self.run(self.load(case, self.options))
        except Exception as error:
            what = f"the runner {self.runner}" if self.runner else "the delegate"
            raise RuntimeError(
                f"{what} does not run a single multiplication: {error}. Check that it was built from this "
                f"release, with {self.delegate.runtime or 'the portable kernels'}, and finds its device."
            ) from None

    def describe(self) -> Facts:
        delegate = self.delegate
        drivers = ("VK_ICD_FILENAMES", "VK_DRIVER_FILES") if delegate.name == "vulkan" else ()
        switches = (text.split("=") for text in delegate.switches)
        return {
            "dialect": "aten",
            "device": delegate.name,
            "versions": {"executorch": version("executorch"), "torch": str(torch.__version__)},
            "environment": {
                "runtime": shlex.join([*self.shell, self.runner]) if self.runner else "in process",
                **{key: os.environ[key] for key in drivers if key in os.environ},
            },
            "fuses": True,
            "lowers": True,
            "pack": delegate.pack,
            "patience": 120,
            "host_only": "aten.erfinv",
            "takes": self._takes(),
            "axes": {key: values for key, values in delegate.axes.items() if key not in self.options},
            "switches": [{"options": {key: text}} for key, text in switches],
        }

    def _takes(self) -> dict[str, list[str]]:
        try:
            names = self.delegate.operators() if self.delegate.runtime else lowering.kernels()
        except (ImportError, AttributeError):  # this release lists them elsewhere
            names = ()
        return {"operators": sorted(names), "dtypes": self.delegate.dtypes.split()}

    def _partitioning(self, options: Mapping[str, str]) -> dict[str, Any]:
        scope: dict[str, Any] = {"exir": executorch.exir}
        exec("\n".join(self.delegate.source(options)), scope)
        return scope

    def load(self, case: AtenCase, options: Mapping[str, str]) -> _Loaded:
        tensors, scope = exporting.tensors_of(case), self._partitioning(options)
        narrowed = self.delegate.narrows(scope.get("options", {}))
        if case.get("survey"):
            left_out, operators = lowering.survey(exporting.export(case, tensors), scope["partitioners"]())
            texts = {"operators": ",".join(operators), "partitioner": self.delegate.call(options)}
            return _Loaded(case, tensors, narrowed, left_out, texts=texts)

        def lower() -> lowering.Lowered:
            exported = exporting.export(case, tensors)
            return lowering.lower(exported, scope["partitioners"](), case, here=not self.runner)

        lowered = self._lowered.get(case, options, lower)
        return _Loaded(case, tensors, narrowed, lowered.left_out, lowered, {"lowered.txt": lowered.graph})

    def run(self, loaded: _Loaded) -> list[np.ndarray]:
        lowered, tensors = loaded.lowered, list(loaded.tensors)
        if lowered is None:
            return []
        arguments = [tensors[place] if isinstance(place, int) else place[0] for place in lowered.arguments]
        log = _Log()
        try:
            with contextlib.redirect_stderr(log):
                outputs = list(self._execute(loaded, lowered.program, arguments))
        except (NotImplementedError, MemoryError, OSError):
            raise
        except Exception as error:
            said = [line for line in log.getvalue().splitlines() if not _CHATTER.search(line)]
            text = " ".join([str(error), *said[:2]])
            raise (NotImplementedError if _LACKING.search(text) else RuntimeError)(text) from None
        signature = lowered.program.exported_program().graph_signature
        for name in signature.user_inputs_to_mutate.values():
            tensors[lowered.arguments[signature.user_inputs.index(name)]] = outputs.pop(0)
        everything = [*(output for output in outputs if isinstance(output, torch.Tensor)), *tensors]
        return [aten_case.to_numpy(everything[place]) for place in loaded.case["results"]]

    def _execute(self, loaded: _Loaded, program: Any, arguments: list[Any]) -> Any:
        if self.runner:
            return runners.execute(program, arguments, self.runner, self.shell)
        # The partitioner has accepted these nodes, so a delegate that fails to load them has crashed.
        loaded.method = loaded.method or Runtime.get().load_program(program.buffer).load_method("forward")
        return loaded.method.execute(arguments)

    def damage(self, loaded: _Loaded) -> None:
        """None can be seen: the runtime works on copies of its inputs, in memory that it has planned."""

    def left_out(self, loaded: _Loaded) -> list[tuple[int, str]]:
        return list(loaded.left_out.items())

    def precision(self, loaded: _Loaded) -> StatedPrecision:
        delegated = self.delegate.make is not None
        return {
            "everywhere": dict(loaded.narrowed),
            "adds_in_place": True,
            "flushes_subnormals": delegated,
            "rounds_partial_sums": delegated,
            "coarse_trigonometry": self.delegate.name == "vulkan",
        }

    def kernel(self, loaded: _Loaded) -> dict[str, str]:
        return loaded.texts

    def script(self, options: Mapping[str, str]) -> dict[str, str]:
        imports = ["import torch", "from executorch import exir", "from executorch.runtime import Runtime"]
        execute = 'Runtime.get().load_program(program.buffer).load_method("forward").execute(arguments)'
        definitions = []
        if self.runner:
            text = inspect.getsource(runners)
            definitions, imports = [text[text.index("\nimport ") :].strip()], imports[:2]
            execute = f"execute(program, arguments, {self.runner!r}, {self.shell!r})"
        axes = self.delegate.axes
        return {
            "imports": "\n".join([_FLATC, *imports, *self.delegate.source(options), 'device = "cpu"']),
            "definitions": "\n\n\n".join([*definitions, _LOWERED.format(execute=execute)]),
            "run": "lowered(model, CONSTANTS, DYNAMIC)",
            **{f"{key}={text}": self.delegate.setting(key, text) for key in axes for text in axes[key]},
        }


def _runner(options: Mapping[str, str]) -> tuple[str, list[str]]:
    """The path of the runner, and the command that reaches it, such as `adb shell`. Both may be empty."""
    runner, shell = (
        options.get("runner", ""),
        shlex.split(options.get("runner_shell", ""), posix=os.name != "nt"),
    )
    if shell and not runner:
        raise ValueError("runner_shell needs a program to run there. Name it with --option runner=PATH.")
    if shell and not shutil.which(shell[0]):
        raise ValueError(f"runner_shell: there is no program {shell[0]!r}. Install it, or give its path.")
    if shell or not runner:
        return runner, shell
    if not (found := shutil.which(os.path.expanduser(runner))):
        raise ValueError(
            f"runner={runner} is no program on this machine. Give the path of an executor_runner; if that is "
            "on a device, add --option 'runner_shell=adb shell'."
        )
    return os.path.abspath(found), []
