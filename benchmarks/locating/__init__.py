"""From a model with one fault to its smallest case, beside Polygraphy and PyTorch's accuracy minifier."""
