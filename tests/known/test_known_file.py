"""The known-failure file as people type it."""

import contextlib
import random
from dataclasses import replace
from pathlib import Path

import pytest

from opvet import UsageError
from opvet._known import phrases, reading, schemas
from opvet._program import GRADIENT
from opvet._program.facts import KINDS, RELATIONS, Fact
from opvet._program.trigger import Condition, Trigger
from opvet._report.target import Target

FROZEN = Path(__file__).with_name("frozen") / "known.toml"


def entries(text):
    Path("known.toml").write_bytes(text if isinstance(text, bytes) else text.encode())
    return [entry.bound() for entry in reading.load(Path("known.toml"))]


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ('op = "Conv"\ntriger = "x"', "line 6: there is no key 'triger'. Did you mean 'trigger'"),
        ('operator = "Conv"', "line 5: .* Did you mean 'op'"),
        ('reason = "x"', "line 4: this entry names no operator"),
        ("op = Conv", "line 5: 'op = Conv' is not valid TOML"),
        ('op = "Cnov"', "line 5: ONNX has no operator 'Cnov'. Did you mean"),
        ('op = "aten.conv2"', "line 5: PyTorch has no operator 'aten.conv2'. Did you mean"),
        ('op = "Conv"\ntrigger = "out_chanels != 4"', "line 6: .* Did you mean 'out_channels'"),
        ('op = "Conv"\ntrigger = "out_channels >= 65,537"', "line 6: .* without commas"),
        ('op = "Conv"\ntrigger = "W is constant"', "line 6: .* Did you mean 'W is a constant'"),
        ('op = "Conv"\ntrigger = "group == 1 or group == 2"', "line 6: .* make `trigger` a list"),
        ('op = "Conv"\ntrigger = "X.dtype == flaot16"', "line 6: there is no dtype 'flaot16'"),
        ('op = "Conv"\ntrigger = "Pad -> Conv"', "line 6: .* Pad, which `op` does not list"),
        ('op = "Conv"\nbackend = "onxruntime"', "line 6: .* Did you mean 'onnxruntime'"),
        ('op = "Conv"\nbackend = "ｔｏｒｃｈ"', "line 6: .* Did you mean 'torch'"),
        ('op =\xa0"Conv"', "line 5: .* special space"),
        ('op = "Conv"\nversions = "<2"', "line 6: `versions` takes a table"),
        ('op = "Conv"\n[known.versions]\ntorch = "about 2"', "line 6: `versions` holds no version range"),
        ('op = "Conv"\nverdict = "bad"', "line 6: .* Choose from imprecise, wrong, crash"),
        ('op = "Conv"\n[[knwon]]', "line 6: there is no key 'knwon' here. Did you mean 'known'"),
    ],
)
def test_a_mistake_is_reported_with_its_line(lines, message):
    with pytest.raises(UsageError, match=f"known.toml, {message}"):
        entries(f'[[known]]\nop = "Neg"\ntrigger = "X holds NaN"\n[[known]]\n{lines}\n'.replace("\n", "\r\n"))


@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-8", "\r")]
)
def test_marks_and_line_ends_change_nothing(encoding, newline):
    plain, saved = (
        entries(FROZEN.read_text()),
        entries(FROZEN.read_text().replace("\n", newline).encode(encoding)),
    )
    assert [vars(entry) for entry in saved] == [vars(entry) for entry in plain]


@pytest.mark.parametrize("kind", sorted(KINDS.keys() - {"role", "product", *RELATIONS}))
def test_every_condition_is_read_back_as_it_is_written(kind):
    text = KINDS[kind].text
    fact = Fact(kind, "self" if "{arg}" in text else "", -1 if "{axis}" in text else 0)
    comparisons = [
        ("<=", 0.1 + 0.2),
        ("in", ((1, 2),)),
        ("not in", (3, "a and b")),
        ("!=", None),
        ("==", "-inf"),
    ]
    yes_or_no = [("==", True), ("==", False)] if KINDS[kind].denial else []
    for test, value in (*yes_or_no, *(comparisons if kind == "attribute" or not yes_or_no else ())):
        way = Trigger((("aten.add",),), (Condition(fact, test, value),))
        assert phrases.parse(phrases.spell(way, ["aten.add"]), ["aten.add"]) == [way]


def test_graphs_products_and_earlier_calls_are_read_back():
    size = Fact("product", node=2, factors=(Fact("role", "K", node=2), Fact("role", "M", node=2)))
    ops = (("aten.neg", "aten.abs"), ("aten.exp",), ("aten.mm",), (GRADIENT,))
    way = Trigger(ops, (Condition(size, "!=", 0, 4),), ((0, 2), (1, 2), (2, 3)), ("aten.mm",))
    text = phrases.spell(way, way.operators)
    assert text == (
        "aten.neg|aten.abs -> aten.exp (reads none) -> aten.mm (reads 1, 2) [K * M % 4 != 0] -> backward"
        " and after an earlier call of aten.mm"
    )
    assert list(map(schemas.bound, phrases.parse(text, ()))) == [way]


def test_usual_spellings_mean_what_they_say():
    (entry,) = entries(
        '[[known]]\nop = "conv2d"\ntrigger = "input.dtype==torch.half and stride == (2, 2) and groups<4"'
    )
    dtype, stride, groups = entry.trigger.conditions
    assert entry.trigger.operators == ("aten.conv2d",)
    assert dtype.admits("float16") and stride.admits(2) and stride.fact.default == 1
    assert groups.admits(3) and not groups.admits(4)


def test_a_whole_shape_stands_for_its_rank_and_extents():
    (way,) = phrases.parse("self.shape == (2, 3) and other.ndim == 1", ["aten.add"])
    assert str(way) == "self.ndim == 2 and self.shape[0] == 2 and self.shape[1] == 3 and other.ndim == 1"
    assert phrases.spell(way, ["aten.add"]) == "self.shape == [2, 3] and other.ndim == 1"


def test_an_entry_holds_for_its_backend_device_and_machine():
    (entry,) = entries(
        '[[known]]\nop = "mm"\nbackend = "torch"\ndevice = "cuda"\nenvironment = { gpu = "*h100*" }'
    )
    here = Target("torch:cuda:1", environment={"gpu": "NVIDIA H100"})
    others = [
        {"name": "inductor:cuda"},
        {"name": "torch:cpu"},
        {"environment": {"gpu": "A100"}},
        {"environment": {}},
    ]
    assert not entry.mismatch(here)
    assert all(entry.mismatch(replace(here, **other)) for other in others)


def test_a_mangled_file_is_read_or_refused_and_never_crashes():
    dice, text = random.Random(0), FROZEN.read_text()
    pieces = [
        *"[]{}()\"'=,.*%<>|#\n\\\0",
        " and ",
        " -> ",
        "; or ",
        "9" * 5000,
        "(" * 300,
        "nan",
        "true",
        "\udc80",
    ]
    read = 0
    for _ in range(1000):
        start = dice.randrange(len(text))
        other = dice.randrange(len(text))
        piece = dice.choice([dice.choice(pieces), text[other : other + 12], ""])
        mangled = text[:start] + piece + text[start + dice.choice([0, 1, 5]) :]
        with contextlib.suppress(UsageError):
            for entry in entries(mangled.encode(errors="surrogateescape")):
                entry.program()
                entry.mismatch(Target("onnxruntime:cpu", {"onnxruntime": "1.20"}))
            read += 1
    assert 100 < read < 900
