"""MNN: its converter turns a case into an `.mnn` file, and its Module API runs that.

`MNN.tools.mnnconvert` must never be imported: it runs pip, and loads a client that reports each conversion.
`_tools.mnnconvert` is the converter that it wraps.
"""

from __future__ import annotations

import contextlib
import hashlib
import importlib.util
import os
import platform
import re
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from .. import native_log, wire
from ..cases import OnnxCase
from ..contract import Converted, Facts, StatedPrecision, Switch
from . import onnx_case, onnx_proto

_DEVICES = ("cpu", "opencl", "vulkan", "metal", "cuda")
_CONVERTER = {"optimizeLevel": ("0", "1", "2"), "optimizePrefer": ("0", "1", "2")}
_MODES = {"precision": ("normal", "high", "low"), "memory": ("normal", "high", "low")}  # in MNN's order
_HINTS = {"WINOGRAD_MEMORY_LEVEL": 3, "GEOMETRY_COMPUTE_MASK": 4}  # of `Interpreter::HintMode`
_NUMBERS = ("numThread", *_HINTS)
# ONNX's element types by number, and the type in which MNN holds each. It has only these four.
_TYPES = {1: "float32", 2: "uint8", 3: "int8", 4: "uint16", 5: "int16", 6: "int32", 7: "int64", 9: "bool"}
_TYPES |= {10: "float16", 11: "float64", 12: "uint32", 13: "uint64"}
_HELD = {
    name: name if name.endswith("int8") else "float32" if "float" in name else "int32"
    for name in _TYPES.values()
}
_CONVERT = "import sys, _tools; _tools.mnnconvert(sys.argv)"
_CHATTER = re.compile(
    r"The device supports|CPU Group|bizCode|Start to|ONNX Model|putTensors|has empty input|^Converted "
)
# Without a kernel, MNN says one of these, and gives no result or leaves it unwritten. Code 2 is NOT_SUPPORT.
_NO_KERNEL = re.compile(r"Create execution error|Don't ha(s|ve) function|Unary Op can not execute|code=2 in")
_MOST_LISTED = 1 << 16  # bytes
_UUID = re.compile(rb"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_RUN = """\
# The `mnnconvert` command wraps this converter, and also reports each conversion to its makers.
folder = tempfile.TemporaryDirectory()
converted = os.path.join(folder.name, "model.mnn")
flags = ["-f", "ONNX", "--modelFile", os.path.abspath(model), "--MNNModel", converted{flags}]
converter = [sys.executable, "-c", "{convert}", *flags]
died = subprocess.run(converter, cwd=folder.name, stdout=sys.stderr).returncode
manager = MNN.nn.create_runtime_manager(({config!r},))
{hints}module = None if died else MNN.nn.load_module_from_file(converted, [], [], runtime_manager=manager)
types = dict(float32=MNN.expr.float, int32=MNN.expr.int, int8=MNN.expr.int8, uint8=MNN.expr.uint8)
arrays, operands = dict(inputs), []
if died:
    raise RuntimeError("MNN's converter died")
for x in (arrays[name] for name in module.get_info()["inputNames"]):
    x = x if x.dtype.name in types else x.astype("float32" if x.dtype.kind == "f" else "int32")
    raw = x.tobytes() if x.dtype == np.int8 else x
    operands.append(MNN.expr.const(raw, list(x.shape), MNN.expr.NCHW, types[x.dtype.name]))
results = module.forward(operands)
if not results:
    raise RuntimeError("MNN gave no results")
results = [MNN.expr.convert(y, MNN.expr.NCHW) if y.data_format == MNN.expr.NC4HW4 else y for y in results]
outputs = [y.read().copy() if y.size else np.empty(y.shape) for y in results]"""


@dataclass
class _Loaded:
    case: OnnxCase
    options: Mapping[str, str]
    folder: tempfile.TemporaryDirectory[str]
    dtypes: Sequence[str]  # that the ONNX model declares for its results
    death: str = ""  # how the converter died, if it did
    module: Any = None
    results: Sequence[Any] = ()

    @property
    def path(self) -> str:
        return os.path.join(self.folder.name, "model.mnn")


class Backend:
    def __init__(self, device: str, options: Mapping[str, str]) -> None:
        import MNN

        self.mnn: Any = MNN
        self.device = device.lower() or "cpu"
        if self.device not in _DEVICES:
            raise ValueError(f"MNN has no backend {device!r}. Choose from {', '.join(_DEVICES)}.")
        for key, text in options.items():
            _check_option(key, text)
        converter = importlib.util.find_spec("_tools")
        if converter is None or converter.origin is None:
            raise RuntimeError("this build of MNN has no converter. Install the one from PyPI.")
        self._converter_folder = os.path.dirname(converter.origin)
        if self.device != "cpu":
            self._try_out(options)

    def _try_out(self, options: Mapping[str, str]) -> None:
        """Without the backend or its driver, MNN only prints a line and runs everything on the CPU."""
        model, inputs = onnx_proto.unary_model(b"Tanh", 4), [("x", np.ones(4, np.float32))]
        case = OnnxCase(model=model, inputs=inputs, outputs=["y"], poison=0, sizes=(), want_kernel=False)
        try:
            self.run(self.load(case, options))
        except (NotImplementedError, RuntimeError) as error:
            raise RuntimeError(
                f"MNN does not run a single Tanh on {self.device}: {error}. Use a build that has this "
                "backend (--python), and install the device's driver."
            ) from None

    def describe(self) -> Facts:
        later = [{"GEOMETRY_COMPUTE_MASK": "0"}, {"WINOGRAD_MEMORY_LEVEL": "0"}, {"precision": "high"}]
        switches: list[Switch] = [{"options": options, "after_conversion": True} for options in later]
        return {
            "dialect": "onnx",
            "device": self.device,
            "versions": {"MNN": self.mnn.version()},
            "converter": "MNN's converter",
            "fuses": True,
            "pack": 8,
            "patience": 20.0 if self.device == "cpu" else 120.0,
            "switches": [*switches, {"options": {"optimizePrefer": "1"}}],
        }

    def load(self, case: OnnxCase, options: Mapping[str, str]) -> _Loaded:
        for _, array in case["inputs"]:
            _as_held(array)
        loaded = _Loaded(case, options, tempfile.TemporaryDirectory(), _result_types(case))
        loaded.death = self._convert(loaded)
        if not loaded.death:
            manager = self.mnn.nn.create_runtime_manager((self._config(options),))
            for hint, value in _hints(options):
                manager.set_hint(hint, value)
            with _listening():
                loaded.module = self.mnn.nn.load_module_from_file(
                    loaded.path, [], list(case["outputs"]), runtime_manager=manager
                )
        return loaded

    def _convert(self, loaded: _Loaded) -> str:
        """Write the `.mnn` file. Gives how the converter died, if it did."""
        model, folder = loaded.case["model"], loaded.folder.name
        source = os.path.join(folder, "model.onnx") if isinstance(model, bytes) else os.path.abspath(model)
        if isinstance(model, bytes):
            with open(source, "wb") as file:
                file.write(model)
        files = ["--modelFile", source, "--MNNModel", loaded.path]
        done = self._call_converter(loaded, "-f", "ONNX", *files, *_flags(loaded.options))
        said = _gist(done.stdout.decode(errors="replace"))
        onnx_case.decline_if_refused(said)  # after some refusals it writes a model all the same, or dies
        if done.returncode in (0, 1) and not os.path.exists(loaded.path):
            raise NotImplementedError(f"it does not convert: {said}")
        if done.returncode == -getattr(signal, "SIGKILL", 9):
            raise NotImplementedError("the converter was killed, perhaps for want of memory")
        if done.returncode:
            how = signal.Signals(-done.returncode).name if done.returncode < 0 else hex(done.returncode)
            return f"MNN's converter died of {how}. {said}".strip()
        return ""

    def _call_converter(self, loaded: _Loaded, *flags: str) -> subprocess.CompletedProcess[bytes]:
        """It gets a process of its own, as for users, so that it cannot spoil the runtime's memory."""
        return subprocess.run(
            [sys.executable, "-S", "-u", "-c", _CONVERT, *flags],
            cwd=loaded.folder.name,  # it keeps weights in a file of a fixed name there
            env={**os.environ, "PYTHONPATH": self._converter_folder},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )

    def _config(self, options: Mapping[str, str]) -> dict[str, Any]:
        modes = {key: values.index(options[key]) for key, values in _MODES.items() if key in options}
        threads = {"numThread": int(options["numThread"])} if "numThread" in options else {}
        return {"backend": self.device.upper(), **modes, **threads}

    def feed(self, loaded: _Loaded, case: OnnxCase) -> _Loaded:
        return replace(loaded, case=case)

    def run(self, loaded: _Loaded) -> list[np.ndarray]:
        if loaded.death:
            raise RuntimeError(loaded.death)
        expr, arrays = self.mnn.expr, dict(loaded.case["inputs"])
        operands = {name: self._operand(arrays[name]) for name in loaded.module.get_info()["inputNames"]}
        with _listening():
            results = loaded.module.forward(list(operands.values()))
            if len(results) != len(loaded.dtypes):
                raise RuntimeError("MNN gave no results")
            loaded.results = [
                expr.convert(each, expr.NCHW) if each.data_format == expr.NC4HW4 else each for each in results
            ]
            values = self.reread(loaded)
        if len(values) > 1 and (misfits := self.left_out(loaded)):  # in a pack, it is not known whose it is
            raise NotImplementedError(misfits[0][1])
        if self.device != "cpu":
            self._prove_placement(loaded, operands)
        return values

    def reread(self, loaded: _Loaded) -> list[np.ndarray]:
        values = []
        for result, dtype in zip(loaded.results, loaded.dtypes):
            array = result.read().copy() if result.size else np.empty(result.shape, _HELD[dtype])
            with np.errstate(over="ignore"):
                values.append(array.astype(dtype) if array.dtype == _HELD[dtype] else array)
        return values

    def left_out(self, loaded: _Loaded) -> list[tuple[int, str]]:
        """A case cannot pass if it is the conversion to the declared type that puts a result in range."""
        for result, dtype in zip(loaded.results, loaded.dtypes):
            held = result.read() if _HELD[dtype] == "int32" and result.size else np.empty(0)
            if held.dtype == np.int32 and (beyond := held[held.astype(dtype) != held]).size:
                return [(0, f"MNN holds {dtype} as int32, and gives {beyond[0]} for one")]
        return []

    def _operand(self, array: np.ndarray) -> Any:
        expr, held = self.mnn.expr, _as_held(array)
        kind = {"float32": expr.float, "int32": expr.int, "int8": expr.int8, "uint8": expr.uint8}
        data = held.tobytes() if held.dtype == np.int8 else held  # it takes no array of int8
        return expr.const(data, list(held.shape), expr.NCHW, kind[held.dtype.name])

    def _prove_placement(self, loaded: _Loaded, operands: Mapping[str, Any]) -> None:
        """Decline a case unless the device ran every operator of it.

        MNN silently gives the CPU each operator that a backend lacks. Only its Session API shows each result,
        so the model runs there once more. A result that has host memory was computed by the CPU.
        """
        on_host: dict[str, bool] = {}

        def after(results: Sequence[Any], operator: Any) -> bool:
            kind = operator.getType()
            on_host[kind] = on_host.get(kind, False) or any(map(_has_host_memory, results))
            return True

        try:
            with _listening():
                interpreter = self.mnn.Interpreter(loaded.path)
                session = interpreter.createSession(self._config(loaded.options))
                inputs = interpreter.getSessionInputAll(session)
                for name, tensor in inputs.items():
                    interpreter.resizeTensor(tensor, tuple(operands[name].shape))
                interpreter.resizeSession(session)
                for name, tensor in inputs.items():
                    tensor.copyFrom(self.mnn.Tensor(operands[name]))
                if code := interpreter.runSessionWithCallBackInfo(session, lambda *_: True, after):
                    raise RuntimeError(f"error {code}")
        except RuntimeError as error:
            raise NotImplementedError(f"it is not known where it ran: {error}") from None
        if kinds := [kind for kind, host in on_host.items() if host]:
            raise NotImplementedError(f"MNN runs {', '.join(kinds)} on the CPU")
        if not on_host:
            raise NotImplementedError(f"it leaves nothing to run on {self.device}")

    def precision(self, loaded: _Loaded) -> StatedPrecision:
        mode = loaded.options.get("precision", "normal")
        arm = platform.machine().lower().startswith(("arm", "aarch"))
        half = mode != "high" if self.device != "cpu" else mode == "low" and arm
        return {
            "everywhere": {"float64": "float16", "float32": "float16"} if half else {"float64": "float32"},
            "flushes_subnormals": True,  # the converter does, in weights
            "rounds_partial_sums": half,
            "coarse_trigonometry": self.device in ("vulkan", "metal"),
        }

    def kernel(self, loaded: _Loaded) -> dict[str, str]:
        """The converted model as text, unless it is large."""
        if os.path.getsize(loaded.path) > _MOST_LISTED:
            return {}
        listing = os.path.join(loaded.folder.name, "converted.json")
        self._call_converter(loaded, "-f", "MNN", "--modelFile", loaded.path, "--JsonFile", listing)
        with open(listing, encoding="utf-8", errors="replace") as file:
            return {"converted.json": file.read()}

    def converted(self, loaded: _Loaded) -> Converted:
        if loaded.death:
            return {"died": True}
        with open(loaded.path, "rb") as file:
            return {"digest": hashlib.sha256(_UUID.sub(b"", file.read())).hexdigest()}

    def script(self, options: Mapping[str, str]) -> dict[str, str]:
        run = _RUN.format(
            convert=_CONVERT,
            flags="".join(f", {flag!r}" for flag in _flags(options)),
            config=self._config(options),
            hints="".join(f"manager.set_hint({hint}, {value})\n" for hint, value in _hints(options)),
        )
        return {"imports": "import subprocess\nimport tempfile\n\nimport MNN", "run": run}


def _check_option(key: str, text: str) -> None:
    choices = {**_CONVERTER, **_MODES}
    if key in choices and text not in choices[key]:
        raise ValueError(f"--option {key}={text}: choose from {', '.join(choices[key])}.")
    if key in _NUMBERS and not text.isdecimal():
        raise ValueError(f"--option {key}={text}: give a whole number.")
    if key not in (known := [*choices, *_NUMBERS]):
        raise ValueError(f"it has no option {key!r}. Choose from {', '.join(known)}.")


def _flags(options: Mapping[str, str]) -> list[str]:
    return [f"--{key}={options[key]}" for key in _CONVERTER if key in options]


def _hints(options: Mapping[str, str]) -> list[tuple[int, int]]:
    return [(hint, int(options[key])) for key, hint in _HINTS.items() if key in options]


def _as_held(array: np.ndarray) -> np.ndarray:
    """An input in the type that MNN holds it in. Raises NotImplementedError if there is none."""
    dtype = wire.dtype_name(array.dtype)
    if dtype not in _HELD:
        raise NotImplementedError(f"MNN takes no {dtype}")
    with np.errstate(over="ignore"):
        held = np.asarray(array, _HELD[dtype], order="C")
    if array.dtype.kind in "iu" and not np.array_equal(held, array):
        raise NotImplementedError(f"MNN takes {dtype} as int32, and an input does not fit")
    return held


def _result_types(case: OnnxCase) -> list[str]:
    """The element type of each result. MNN has no way to say that it stands for a wider one."""
    fields, declared = onnx_proto.fields, {}
    for graph in fields(onnx_proto.model_bytes(case["model"]), onnx_proto.GRAPH):
        for output in fields(graph, onnx_proto.OUTPUT):
            tensors = [tensor for kind in fields(output, 2) for tensor in fields(kind, 1)]
            number = tensors[0][1] if tensors and tensors[0][:1] == b"\x08" else 0
            declared[fields(output, onnx_proto.NAME)[0].decode()] = _TYPES.get(number, "")
    dtypes = [declared.get(name, "") for name in case["outputs"]]
    if not all(dtypes):
        raise NotImplementedError("MNN has no type for one of its results")
    return dtypes


def _has_host_memory(tensor: Any) -> bool:
    try:
        tensor.getHost()
    except ValueError:  # Python makes no capsule of a null pointer
        return False
    return True


@contextlib.contextmanager
def _listening() -> Iterator[None]:
    """MNN prints its errors and goes on. Raise its refusals, and put what it said into any other error."""
    failure = ""
    with native_log.listening() as heard:
        try:
            yield
        except Exception as error:
            failure = str(error.__cause__ or error)
        said = _gist(heard())
    onnx_case.decline_if_refused(said)
    if _NO_KERNEL.search(said):
        raise NotImplementedError(said)
    if failure:
        raise RuntimeError(f"{failure}: {said}".strip(": "))


def _gist(log: str) -> str:
    lines = (re.sub(r"^\[[\d:]+\] \S*:\d+: ", "", line) for line in log.splitlines())
    return " ".join(dict.fromkeys(line.strip() for line in lines if not _CHATTER.search(line)))
