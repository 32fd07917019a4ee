"""Known failures: the file that lists them, and what they excuse in a run."""
