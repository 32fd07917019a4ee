"""On an Apple GPU, a model scores its first and last words wrongly, and raises nothing.

Reported for PyTorch 2.3.1 on mps: https://github.com/pytorch/pytorch/issues/129207
"""

from walk import MODELS, Walk

walk = Walk(__doc__, real="torch:mps", stand_in="torch:cpu", plants=["conv_channels_wrap"])
model = MODELS / "wide_head.py"

walk.step("Find the faulty layer, its smallest case and the threshold")
run = walk.opvet("verify", model, out="found", expect=1)

walk.step("This is the script to send to the maintainers")
walk.show(run / walk.findings(run)[0]["repro"])

walk.step("Write a workaround")
guards = walk.folder / "guards.py"
walk.opvet("guard", run, "-o", guards, out="guarded")

walk.step("With `import guards`, the unchanged model is right")
walk.opvet("verify", model, "--preload", guards, out="guarded")
