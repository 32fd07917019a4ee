"""A bank of faulty kernels. Each passes `allclose` on its example, and has a sound twin.

A set is a folder, and each file in it is one that `opvet kernel` takes. The file has the line
`FAULTY = True`; its twin is the same file with `FAULTY = False`. Its inputs are on the GPU, if any.

blind/  was written from public bug reports, without sight of the sweep's code
tuned/  was written along with the sweep
gpu/    has faults that only a GPU shows
"""
