"""Rewrites that keep a Program's meaning, and the search for one that a faulty backend gets right."""
