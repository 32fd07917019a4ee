"""On a Moore Threads GPU, a half-precision model's float32 logits are all zero, and its attention is garbage.

Reported for torch_musa before 2.13.0: https://github.com/MooreThreads/torchada/pull/116
"""

import os

from walk import MODELS, PLANTED, Walk

walk = Walk(__doc__, real="torch:musa", stand_in="torch:musa", plants=[PLANTED / "torch_musa.py"])
model = MODELS / "float32_logits.py"

walk.step("Find the faulty calls")
run = walk.opvet("verify", model, out="found", expect=1)

walk.step("Write guards for them")
guards = walk.folder / "guards.py"
walk.opvet("guard", run, "-o", guards, out="guarded")
walk.show(guards)

walk.step("With `import guards`, the unchanged model is right")
walk.opvet("verify", model, "--preload", guards, out="guarded")

if walk.planted:
    walk.step("On a stand-in for the release that fixes it, the findings are gone, and the guards can go")
    os.environ["STAND_IN_RELEASE"] = "2.13.0"
    walk.opvet("replay", run, out="fixed")
