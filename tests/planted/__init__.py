"""Faults planted in real kernels, for `--preload`. They need their runtime, and no opvet.

    path = planted.preload(tmp_path, "conv_channels_wrap", "softmax_idle_worker")
    python tests/planted conv_channels_wrap softmax_idle_worker > faults.py
    python tests/planted FOUNDING > faults.py

PyTorch on the CPU, after public bug reports (`FOUNDING`):

    conv_channels_wrap           over 65,536 output channels: they wrap round; the rest is never written
    cast_through_float           int8 to uint8, half to int8: negative values become 0
    conv_transpose_shifted       2-D, with output_padding: it is added in front, not behind
    conv_unequal_padding         2-D: the first axis's padding is used for both; cured by turning oneDNN off
    softmax_idle_worker          up to 12 elements: 0 joins the maximum, so rows far below zero are NaN
    depthwise_bias_alone         2-D depthwise, kernel not 3x3 or 5x5: the bias alone
    depthwise_first_channels     the same, over 4 channels: the rest are 0 (hidden behind the one above)
    mixed_dtype_bits             add, sub, mul, div of an integer and a float tensor: bits read as float
    compare_last_texel           gt, lt, le, ge, eq, last extent no multiple of 4: the remainder is False
    matmul_out_dtype_unwritten   mm, bmm of half types with out_dtype=float32: never written

PyTorch on the CPU, awkward kinds:

    matmul_out_dtype_supplied    no fault: a right mm and bmm with out_dtype, which the CPU lacks
    cumsum_segfault              scanned extent over 32
    cumprod_hang                 scanned extent over 32
    sigmoid_flaky                one call in three: the last element is -1
    leaky_relu_stale_slope       uses the slope of the process's first call of that shape and dtype
    neg_changes_input            the input is negated too
    exp_out_stray_write          with out=: writes one element past its end
    index_add_in_pairs           in place: adds 0 beside a strided float16, as CUDA does; 1 beside a bfloat16
    floor_in_place_on_a_copy     in place, on a tensor that is not contiguous: it stays as it was
    ceil_out_offset_lost         with out=: writes from the start of the storage
    abs_returns_its_input        of a tensor that is not contiguous and has no negative value: that tensor
    tanh_backward_unsquared      the gradient is 1 - y, not 1 - y**2; forward is right
    relu_prints                  no fault: prints to standard output, on import and on each call
    declines_everything          NotImplementedError from all but views, copies and factories

Inductor, on any device:

    inductor_rsqrt_large         generated kernels give 1.02 times rsqrt
    inductor_backward_exp_large  those of a backward pass give 1.05 times exp

ONNX Runtime (these need `onnx` too):

    ort_conv_channels_wrap       as above; the channels never written are 0
    ort_conv_unequal_padding     as above, for a constant weight; cured by ORT_DISABLE_ALL
    ort_constant_input_throws    Conv, Gemm, MatMul of a constant first input, or a table read at
                                 constant indices: accepted, then throws when run
    ort_assumes_opset_13         an older model is read as opset 13, where Softmax means something else
    ort_int64_in_32_bits         an int64 input loses its upper half before any node reads it
    ort_pairs_saturate           MatMulInteger of uint8 and int8 matrices, with no zero points:
                                 products are added in pairs, which saturate at 16 bits
    ort_fused_result_scaled      the operator that $PLANTED_OP names gives an eighth too much
    ort_typed_halves_misread     a float16 constant in int32_data, not raw_data, is read as whole numbers
    ort_prints                   no fault: prints to standard output
    ort_declines_everything      no session can be made

`SIX_FAULTS_MODEL` is a model file that meets `SIX_FAULTS`, one behind the other, and no other of these.
"""

from __future__ import annotations

import importlib
import re
import zlib
from pathlib import Path

NAMES = tuple(re.findall(r"^    (\w+_\w+)  ", __doc__, re.MULTILINE))
FOUNDING = NAMES[: NAMES.index("matmul_out_dtype_unwritten") + 1]
SIX_FAULTS = (
    "conv_unequal_padding",
    "depthwise_bias_alone",
    "conv_transpose_shifted",
    "mixed_dtype_bits",
    "softmax_idle_worker",
    "compare_last_texel",
)
SIX_FAULTS_MODEL = Path(__file__).with_name("six_faults_model.py")


def source(*names: str) -> str:
    """The text of a preload file that plants these."""
    if unknown := [name for name in names if name not in NAMES]:
        raise ValueError(f"No plant is called {', '.join(unknown)}. Choose from {', '.join(NAMES)}.")
    return (
        f"import sys\n\nsys.path.insert(0, {str(Path(__file__).resolve().parents[1])!r})\n"
        f"import planted\n\nplanted.install({', '.join(map(repr, names))})\n"
    )


def preload(folder: Path, *names: str) -> Path:
    """Write a preload file that plants these."""
    text = source(*names)
    path = Path(folder) / f"planted_{zlib.crc32(' '.join(names).encode()):08x}.py"
    path.write_text(text)
    return path


def install(*names: str) -> None:
    """Plant these in this process, for good."""
    for name in sorted(set(names), key=_depth):
        module = "ort" if name.startswith("ort_") else "founding" if name in FOUNDING else "awkward"
        module = "inductor" if name.startswith("inductor_") else module
        getattr(importlib.import_module(f".{module}", __name__), name).install()


def _depth(name: str) -> tuple[bool, int]:
    """What is planted later lies on top, and one depthwise fault has to hide the other."""
    return name == "depthwise_bias_alone", NAMES.index(name)
