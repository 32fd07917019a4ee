"""What PyTorch's optimisers call: operators on lists of tensors, and fused steps.

A launch takes many tensors, in chunks. So a list may be long, and one of its tensors has the roles' extents.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from ..._program import Recipe, Ref
from ..case import CaseKind
from ..draft import Draft
from ..form import FILTERED, FLOATS, ORDINARY, POSITIVE, Family, Form, Role, Seldom
from .axes import RANKS, elements

_ELEMENTS = {"length": Role((3, 19)), "rows": Role((3, 7))}
_LISTS = {"tensors": (3, 1, 2), "many": Seldom((False, True)), "main": ("middle", "first", "last"), **RANKS}
_MANY = 40  # past the 36 tensors of each of four lists that one launch on CUDA takes
_STEPS = Recipe("integers", 0, 1, 9)
_ORDINARY = replace(FILTERED, usual=(ORDINARY,))


def _shapes(draft: Draft) -> list[tuple[int, ...]]:
    count = _MANY if draft["many"] and not draft.point.aimed else draft["tensors"]
    shapes: list[tuple[int, ...]] = [((5,), (2, 3), (1,))[place % 3] for place in range(count)]
    shapes[{"first": 0, "middle": count // 2, "last": -1}[draft["main"]]] = elements(draft)
    return shapes


def _list(draft: Draft, name: str, recipe: Recipe | None = None) -> tuple[Ref, ...]:
    """Without a recipe, each tensor is an operand."""
    named = [(f"{name}_{place}", shape) for place, shape in enumerate(_shapes(draft))]
    return tuple(draft.given(*each, recipe) if recipe else draft.operand(*each) for each in named)


def _on_lists(**operands: Recipe | None) -> Callable[[Draft], None]:
    """Make a `write` function for an operator that takes these lists."""

    def write(draft: Draft) -> None:
        args: dict[str, Any] = {key: _list(draft, key, recipe) for key, recipe in operands.items()}
        count = len(args["self"])
        if scale := draft.get("scalars"):
            args["scalars"] = tuple(scale * (1 + place % 3) for place in range(count))
        results = 0 if draft.op.split(".")[1].endswith("_") else count
        draft.call_many(results, **args, **draft.pick("alpha", "value", "scalar", "weight", "ord"))

    return write


def _adam(draft: Draft) -> None:
    count = len(_shapes(draft))
    draft.call_many(
        0,
        self=_list(draft, "param"),
        grads=_list(draft, "grad"),
        exp_avgs=_list(draft, "mean", ORDINARY),
        exp_avg_sqs=_list(draft, "square", POSITIVE),
        max_exp_avg_sqs=_list(draft, "most", POSITIVE) if draft["amsgrad"] else (),
        state_steps=tuple(draft.given(f"step_{place}", (), _STEPS, "float32") for place in range(count)),
        lr=0.5,  # so large that a step shows beside the rounding of a parameter in half precision
        beta2=0.875,
        **draft.pick("beta1", "weight_decay", "eps", "amsgrad", "maximize"),
    )


def _sgd(draft: Draft) -> None:
    momentum = draft["momentum"]
    draft.call_many(
        0,
        self=_list(draft, "param"),
        grads=_list(draft, "grad"),
        momentum_buffer_list=_list(draft, "buffer", ORDINARY) if momentum else (),
        lr=0.5,
        momentum=momentum,
        nesterov=draft["nesterov"] and bool(momentum),
        is_first_step=draft["is_first_step"] and bool(momentum),
        **draft.pick("weight_decay", "dampening", "maximize"),
    )


def _form(
    name: str, write: Callable[[Draft], None], weight: float, attributes: Mapping[str, Sequence[Any]]
) -> Form:
    return Form(f"aten.{name}", write, _ELEMENTS, {**attributes, **_LISTS}, FLOATS, _ORDINARY, weight)


_FLAG = (False, True)
_STEP = {"weight_decay": (0.0, 0.25), "maximize": _FLAG}
_ADAM = _STEP | {"amsgrad": _FLAG, "beta1": (0.75, 0.25), "eps": (1e-8, 0.5)}
_SGD = _STEP | {"momentum": (0.75, 0.0), "dampening": (0.0, 0.5), "nesterov": _FLAG, "is_first_step": _FLAG}
_QUOTIENT = _on_lists(self=None, tensor1=None, tensor2=POSITIVE)

FAMILY = Family(
    "optimisers",
    (
        _form("_foreach_add_.List", _on_lists(self=None, other=None), 0.7, {"alpha": (-0.5, None, 2)}),
        _form("_foreach_mul_.Scalar", _on_lists(self=None), 0.3, {"scalar": (0.75, -2)}),
        _form("_foreach_div_.ScalarList", _on_lists(self=None), 0.3, {"scalars": (0.75, -2)}),
        _form("_foreach_lerp_.Scalar", _on_lists(self=None, tensors1=None), 0.3, {"weight": (0.125, 0.75)}),
        _form(
            "_foreach_addcmul_.Scalar",
            _on_lists(self=None, tensor1=None, tensor2=ORDINARY),
            0.4,
            {"value": (0.25, None, -2)},
        ),
        _form("_foreach_addcdiv_.ScalarList", _QUOTIENT, 0.4, {"scalars": (-0.25, 1)}),
        _form("_foreach_norm.Scalar", _on_lists(self=None), 0.4, {"ord": (2, 1, float("inf"))}),
        _form("_fused_adamw_", _adam, 0.7, _ADAM),
        _form("_fused_adam_", _adam, 0.4, _ADAM),
        _form("_fused_sgd_", _sgd, 0.3, _SGD),
    ),
    ("optimizers", "optimiser", "optimizer"),
    without=frozenset({CaseKind.BACKWARD}),
    giant=False,
)
