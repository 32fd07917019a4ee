"""Work that outlasts one process: a sweep's journal, Ray clusters, and environments for other releases."""
