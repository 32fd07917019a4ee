"""The reference against ONNX Runtime, on random attributes, opsets and types."""

from importlib.metadata import version

import pytest
from dialects.onnx.random_calls import MAKERS, random_call
from packaging.version import Version

from opvet._errors import InvalidProgram
from opvet._judge import Verdict


def _old_runtime_departs(program):
    """Faults of 1.23, the last release for Python 3.10. Release 1.32 agrees with the reference on these."""
    (node,), first = program.nodes, program.inputs["x0"]
    given = node.args.get
    if node.op == "AveragePool":
        return given("count_include_pad") and given("auto_pad", "").startswith("SAME")
    if node.op == "Attention":
        return given("is_causal") and given("softcap")
    if node.op == "STFT":  # of a complex signal
        return first.shape[-1] == 2
    return node.op.startswith("Reduce") and (not first.size or given("noop_with_empty_axes"))


def _runtime_departs_from_the_specification(program):
    """The faults of ONNX Runtime itself that these calls meet, each read against the specification."""
    if Version(version("onnxruntime")) < Version("1.32") and _old_runtime_departs(program):
        return True
    (node,), dtype = program.nodes, program.inputs["x0"].dtype
    given = node.args.get
    if node.op.endswith("Pool"):  # SAME padding ignores the dilation
        return given("auto_pad", "").startswith("SAME") and max(given("dilations", [1])) > 1
    if node.op == "Resize":
        return (
            (given("axes") and given("keep_aspect_ratio_policy"))  # a negative axis is not resized
            or ("int" in dtype and (given("antialias") or given("mode") == "cubic"))  # negatives become 0
            or given("coordinate_transformation_mode")
            == "tf_crop_and_resize"  # an equal extent is not cropped
        )
    if node.op == "Pow":  # through double
        return dtype == "int64"
    return node.op in ("Shrink", "DFT", "STFT") and dtype == "float64"  # partly in float32


@pytest.mark.parametrize("op", MAKERS)
def test_the_reference_agrees_with_onnx_runtime(runtime, op):
    agreed = 0
    for seed in range(200):
        if seed >= 30 and agreed >= 3:  # an old release declines many calls
            break
        program = random_call(op, seed)
        if _runtime_departs_from_the_specification(program):
            continue
        try:
            outcome = runtime.check(program)
        except InvalidProgram:
            continue
        assert outcome.verdict is not Verdict.WRONG, (seed, outcome.reason)
        assert "the reference failed" not in outcome.reason, seed
        agreed += outcome.verdict is Verdict.OK
    assert agreed >= 3
