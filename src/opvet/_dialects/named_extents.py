"""The named extents of common layers, for the `roles` of registry entries in both dialects.

Each function takes the names that the operator's schema gives to its operands.
"""

from __future__ import annotations


def convolution(data: str, weight: str, groups: str, transposed: bool | str) -> dict[str, str]:
    """`transposed` may be the name of the argument that says so."""
    whole, grouped = f"{weight}.shape[0]", f"{weight}.shape[1] * {groups}"

    def either(plain: str, flipped: str) -> str:
        if isinstance(transposed, str):
            return f"({flipped} if {transposed} else {plain})"
        return flipped if transposed else plain

    return {
        "out_channels": either(whole, grouped),
        "in_channels": either(grouped, whole),
        "depthwise": f"1 < {groups} == {either(grouped, whole)}",
        "kernel": f"{weight}.shape[2:]",
        "kernel_width": f"{weight}.shape[-1]",
        "batch": f"({data}.shape[0] if len({data}.shape) == len({weight}.shape) else 1)",
        "width": f"{data}.shape[-1]",
    }


def product(left: str, columns: str) -> dict[str, str]:
    """A product of two matrices. `columns` is the expression for the result's last extent."""
    return {"K": f"{left}.shape[-1]", "M": f"(1, *{left}.shape)[-2]", "N": columns}


def batched_product(left: str, right: str) -> dict[str, str]:
    """A product of matrices whose leading axes broadcast."""
    columns = f"({right}.shape[-1] if len({right}.shape) > 1 else 1)"
    outer = (f"max((1, 1, 1, *{left}.shape)[{axis}], (1, 1, 1, *{right}.shape)[{axis}])" for axis in (-4, -3))
    return {**product(left, columns), "batch": f"({' * '.join(outer)})"}


def image(data: str) -> dict[str, str]:
    """A batch of images, with the channels on the second axis."""
    return {"channels": f"{data}.shape[1]", "batch": f"{data}.shape[0]"}
