"""The commands as functions: budgets, and the order of the stages.

Each has a file or a folder of its name. They share `session`, `tally`, `models`, `known` and `saved`.
"""
