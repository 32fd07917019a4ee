"""On Radeon GPUs, a convolution that pads its axes unequally fails `migraphx-driver verify`.

Reported for MIGraphX with MLIR, in a quantised model: https://github.com/ROCm/AMDMIGraphX/issues/2407
"""

from pathlib import Path

from walk import MODELS, Walk

STAND_IN = Path(__file__).resolve().parents[1] / "tests" / "planted" / "rocm" / "migraphx.py"

walk = Walk(__doc__, real="migraphx:gpu", stand_in="migraphx:gpu", plants=[STAND_IN])
model = MODELS / "unequal_padding.py"

walk.step("Verify the program that the driver takes; find the attribute, and the switch that cures it")
run = walk.opvet("verify", model, out="found", expect=1)
finding = walk.findings(run)[0]

walk.step("This is the smallest case, for the maintainers and their `migraphx-driver verify`")
walk.show(run / finding["folder"] / "migraphx_program.py")

walk.step("With the switch, the unchanged program is right")
if not finding["switch"]:
    raise SystemExit("None of this backend's switches cures it. `opvet repair` rewrites an ONNX model.")
switch = [word for pair in finding["switch"].items() for word in ("--option", "=".join(pair))]
walk.opvet("verify", model, *switch, out="switched")
