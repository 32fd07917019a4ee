"""Forty faults that measure the sweep and are never used to improve it.

Do not read this package's other files if you work on the sweep's cases, and never change the cases because of
a fault in here: its count would then say nothing of faults that nobody has seen. They were written without
sight of opvet's source, from the kinds of fault that public trackers report. Each has kernels of its own and
shows on tensors of under 2^19 elements.

    python -m benchmarks.planted_faults held_out --seed 1 --time 120
    PLANTS=held_out opvet sweep -b torch:cpu --preload benchmarks/planted/preload.py

The benchmark prints counts only, and no name of a fault found or missed, so that nobody tunes on them by
accident. Its `--names` option gives them away, as do the findings in a run's folder.
"""

from . import arguments, extents, layouts, state, values  # noqa: F401 (they fill ENTRIES)
