"""Faults of IREE, for `--preload`: one in its ONNX importer, and two in its compiler."""

import subprocess

import iree.compiler
from iree.compiler import ir
from iree.compiler.extras import onnx_importer

_import_attributes, _compile = onnx_importer.NodeImporter.import_attributes, iree.compiler.compile_str


def import_attributes(self, attributes):
    """`alpha` is ignored."""
    return _import_attributes(self, [each for each in attributes if each.name != "alpha"])


def compile_str(source, extra_args):
    """For the CPU's own instructions, Neg becomes Abs. Floor kills the compiler."""
    text = str(ir.Module.parse(source, ir.Context()))
    if "onnx.Floor" in text:
        raise iree.compiler.CompilerToolError(subprocess.CompletedProcess(["iree-compile"], -11, b"", b""))
    if "--iree-llvmcpu-target-cpu=host" in extra_args and "--compile-to=input" not in extra_args:
        source = text.replace("onnx.Neg", "onnx.Abs") if "onnx.Neg" in text else source
    return _compile(source, extra_args=extra_args)


onnx_importer.NodeImporter.import_attributes, iree.compiler.compile_str = import_attributes, compile_str
