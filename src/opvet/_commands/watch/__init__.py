"""`watch`: judge the calls of a PyTorch program, which runs in another process than the reference."""
