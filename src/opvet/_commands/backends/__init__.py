"""`backends`: which runtimes start, and whether an adapter keeps its contract."""
