"""A preload for PyTorch: a convolution with unequal padding gives wrong values."""

import planted

planted.install("conv_unequal_padding")
