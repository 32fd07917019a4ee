"""One file for each runtime. Each defines `Backend`, as `contract.Adapter` describes."""
