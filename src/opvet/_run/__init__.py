"""The commands as functions: budgets, and the order of the stages."""
