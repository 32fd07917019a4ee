import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest

import opvet

from .pages import ROOT
from .plan import FAULTY

MODEL = """
<ir_version: 8, opset_import: ["" : 18]>
model (float[batch, 3] x) => (float[batch, 3] y) { y = Neg(x) }
"""
FILES = {
    "train.py": "import torch\n\ntorch.nn.Linear(3, 2)(torch.randn(4, 3)).tanh().sum().backward()\n",
    "program.py": """
import migraphx

p = migraphx.program()
m = p.get_main_module()
x = m.add_parameter("x", migraphx.shape(type="float_type", lens=[2, 3]))
m.add_return([m.add_instruction(migraphx.op("relu"), [x])])
""",
    "known.toml": "format = 1\n",
    "operators.py": "import opvet\n\nopvet.register_operator('Abs', abs, domain='docs')\n",
    **dict.fromkeys(("model.py", "mylib.py", "vendor_patch.py", "register_vulkan.py"), ""),
}


@pytest.fixture(scope="session")
def first_files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reader")
    for name, text in FILES.items():
        (folder / name).write_text(text)
    shutil.copytree(ROOT / "examples", folder / "examples")
    onnx.save(onnx.parser.parse_model(MODEL), folder / "model.onnx")
    np.savez(folder / "inputs.npz", x=np.arange(6.0).reshape(2, 3))
    opvet.verify(folder / "model.onnx", preload=FAULTY, out=folder / "run")
    for name in ("found", "first", "last-night"):
        shutil.copytree(folder / "run", folder / name)
    shutil.copytree(folder / "run" / "findings", folder / "findings")
    return folder


@pytest.fixture
def files(first_files, tmp_path, monkeypatch):
    """A working directory with the files and runs that the pages take their reader to have."""
    monkeypatch.chdir(shutil.copytree(first_files, tmp_path / "reader"))
    return Path.cwd()
