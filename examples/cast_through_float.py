"""A decoder is right on one Mac and wrong on another: bytes above 127 turn black, and the picture shifts.

tinygrad's tests met both on Metal, in casts from int8 to uint8 and in a transposed convolution with output
padding, and were switched off. tinygrad 0.14 has a relative of the first on WebGPU: name tinygrad:webgpu.
"""

import onnx
from walk import MODELS, PLANTED, Walk

walk = Walk(__doc__, real="tinygrad:metal", stand_in="tinygrad:cpu", plants=[PLANTED / "tinygrad_faults.py"])
model = walk.folder / "byte_decoder.onnx"
onnx.save(onnx.parser.parse_model((MODELS / "byte_decoder.onnxtxt").read_text(encoding="utf-8")), model)

walk.step("Find every faulty node")
run = walk.opvet("verify", model, out="found", expect=1)

walk.step("Read the kernel that was generated for the first")
for kernel in (run / walk.findings(run)[0]["folder"]).glob("kernel-*"):
    walk.show(kernel)

walk.step("Rewrite those nodes; the written model is verified again")
walk.opvet("repair", model, "-o", walk.folder / "repaired.onnx", out="repaired")

walk.step("After each upgrade, ask whether the workaround can go. Here the fault is still there")
walk.opvet("replay", run, out="replayed", expect=1)
