"""Remedies for PyTorch: which kernel calls are faulty, and which of `opvet.guard.remedies` fixes them."""
