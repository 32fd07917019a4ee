"""On a phone's GPU, a segmentation model gives NaN. Fix that, and its masks are still wrong.

Reported for ExecuTorch's Vulkan delegate: softmax, depthwise convolution, operands of mixed dtypes and
comparisons were each wrong, one behind the other. docs/backends.md says how to reach that delegate.
"""

import subprocess

from walk import MODELS, Walk

walk = Walk(
    __doc__,
    real="executorch:vulkan",
    stand_in="torch:cpu",
    plants=["softmax_idle_worker", "depthwise_bias_alone", "compare_last_texel"],
)

walk.step("Export the model, as you would to deploy it")
model = walk.folder / "segmenter.pt2"
subprocess.run([walk.python, MODELS / "segmenter.py", model], check=True)
print(f"Wrote {model}")

walk.step(
    "One run names every faulty layer: each is checked on the reference's inputs, so none hides another"
)
run = walk.opvet("verify", model, out="found", expect=1)

walk.step("Each finding has a script for the maintainers. This is the first")
walk.show(run / walk.findings(run)[0]["repro"])

walk.step("Rewrite those layers. The written model is verified in turn")
walk.opvet("repair", model, "-o", walk.folder / "repaired.pt2", out="repaired")
