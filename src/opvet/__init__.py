"""Find, locate, explain and work around silently wrong kernels."""

__version__ = "0.1.0"
