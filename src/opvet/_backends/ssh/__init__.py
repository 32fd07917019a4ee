"""`--ssh`: a worker on another machine, which needs only Python, NumPy and the runtime."""
