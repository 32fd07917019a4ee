"""Faults of tinygrad on some Metal GPUs, on any of its devices. They change the kernels that it generates."""

from tinygrad import Tensor, dtypes

_cast, _conv_transpose = Tensor.cast, Tensor.conv_transpose2d


def cast(self, dtype):
    """int8 to uint8 goes through float, where a negative value saturates."""
    if (self.dtype, dtype) == (dtypes.int8, dtypes.uint8):
        self = _cast(self, dtypes.float32).maximum(0)
    return _cast(self, dtype)


def conv_transpose2d(self, weight, bias=None, groups=1, stride=1, dilation=1, padding=0, output_padding=0):
    """The output padding is added in front, not behind."""
    result = _conv_transpose(self, weight, bias, groups, stride, dilation, padding, output_padding)
    axes = tuple(range(2, result.ndim))
    shifts = (output_padding,) * len(axes) if isinstance(output_padding, int) else tuple(output_padding)
    return result.roll(shifts, axes) if any(shifts) else result


Tensor.cast, Tensor.conv_transpose2d = cast, conv_transpose2d
