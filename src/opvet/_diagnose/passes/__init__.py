"""The shrinker's passes: plain functions that propose simpler cases to a Search."""
