"""Invent Programs: operator families, borrowed samples, variations, and the plan that orders them."""
