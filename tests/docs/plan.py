"""What becomes of each example. One that is not listed here is run as it stands, and must succeed."""

from dataclasses import dataclass

from .pages import ROOT

FAULTY = ROOT / "tests" / "report" / "faulty_runtime.py"


@dataclass(frozen=True)
class Run:
    status: int = 0
    more: tuple[str, ...] = ()  # words for the end of the command, where they override its own


@dataclass(frozen=True)
class Save:
    """The block is a file that later examples use."""

    name: str


@dataclass(frozen=True)
class Skip:
    """It is not run. An `opvet` command is parsed all the same, and Python is compiled."""

    reason: str


PLANTED = ("--preload", str(FAULTY))  # Neg is wrong, and with it model.onnx
FEW = ("--cases", "8")
# A sweep is the same command on every backend, and this one starts soonest.
# Unoptimised, since the first cases meet a faulty fusion of the last release for Python 3.10.
FEW_ON_THE_CPU = ("-b", "onnxruntime", "--option", "graph_optimization_level=ORT_DISABLE_ALL", *FEW)
NIGHTLY = (*FEW_ON_THE_CPU, *PLANTED, "--ops", "Neg", "--dtypes", "float32")

GPU = Skip("needs a GPU")
INDEX = Skip("needs the package index")
GUARD = Skip("needs a faulty device; tests/commands/test_guard.py takes these steps on a planted fault")
WATCH = Skip("tests/commands/watch/test_watch.py runs the command")
KERNEL = Skip("tests/commands/test_kernel.py runs the like")
RECIPE = Skip("test_recipes.py follows it")
BENCHMARK = Skip("takes minutes")

# By page, and by a piece of the example's text. The first that fits holds.
PLAN = {
    "README.md": {
        "opvet-env": INDEX,
        "my-env": GPU,
        "mean_pool": Run(1),
        "scripts/": Skip("CI runs it, and these tests with it"),
        "verify model.onnx": Run(1, PLANTED),
        "repair": Skip("docs/repair.md has it too"),
        "watch": WATCH,
        "opvet kernel": KERNEL,
        "bisect": INDEX,
        "sweep": GPU,
        "found": GUARD,
    },
    "docs/ssh.md": {"": Skip("needs another machine; tests/ssh starts one")},
    "CONTRIBUTING.md": {"": Skip("CI runs it, and these tests with it")},
    "examples/README.md": {
        "torch:mps": GPU,
        "python examples/": Skip("takes a minute; tests/backends runs three other walk-throughs"),
    },
    "docs/backends.md": {
        "start each": Skip("starts every runtime; tests/cli runs it"),
        "torch:mps": GPU,
        "migraphx:gpu": GPU,
        "pip install": INDEX,
        "xnnpack": Skip("lowering takes many seconds; tests/backends/test_executorch.py verifies on it"),
        "vulkan": Skip("needs a build with the Vulkan delegate"),
    },
    "docs/benchmarks.md": {"benchmarks": BENCHMARK},
    "docs/compilers.md": {"": Skip("needs TVM or IREE; scripts/runtimes tests them")},
    "docs/mobile.md": {"": Skip("needs LiteRT or MNN; scripts/runtimes tests them")},
    "docs/export.md": {
        "mean_pool": Skip("README.md has it too"),
        "sweep": Skip("exporting takes many seconds; tests/commands/test_export.py sweeps an exporter"),
    },
    "docs/kernel.md": {"": KERNEL},
    "docs/extending.md": {"--operators": Skip("tests/test_custom_operators.py runs it"), "": RECIPE},
    "docs/findings.md": {"repro.py": Run(1), "findings/ID --python": Run(1, PLANTED), "bisect": INDEX},
    "docs/ci.md": {
        "--write-known": Run(1, NIGHTLY),
        "--known known.toml --strict": Run(0, NIGHTLY),
        "--ray": Skip("needs a cluster"),
        "matrix.shard": Skip("is part of a GitHub workflow"),
        "--junit": Skip("is part of a GitHub workflow"),
        "--resume": Run(0, (*FEW_ON_THE_CPU, "--out", "long")),
        "--shard": Run(0, FEW_ON_THE_CPU),
        "merge": Run(3),  # three shards are missing
    },
    "docs/guards.md": {
        "guard.install": RECIPE,
        "guard.status": RECIPE,
        "found": GUARD,
        "import guards": GUARD,
    },
    "docs/hunt.md": {"hunt": Skip("its status changes as faults are fixed; test_hunt.py runs it")},
    "docs/pytest.md": {
        "pytest.mark": Save("test_kernels.py"),
        # tests/known/test_plugin.py runs such tests.
        "pytest -n": Run(0, ("--collect-only", "--opvet-backend=onnxruntime")),
    },
    "docs/sweep.md": {
        "benchmarks": BENCHMARK,
        "--jobs": Skip("takes four processes; tests/fleet runs several jobs"),
        "# 60 seconds": GPU,
        "--giant": GPU,
        "sweep": Run(0, FEW_ON_THE_CPU),
    },
    "docs/verify.md": {"cuda": GPU},
    "docs/watch.md": {"torch:mps": GPU, "opvet watch": WATCH},
}


def key_of(page, example):
    return next((key for key in PLAN.get(page, ()) if key in example.text), None)


def fate(page, example):
    return PLAN.get(page, {}).get(key_of(page, example), Run())
