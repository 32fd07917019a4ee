"""What every command shares while it runs: workers, budget, findings, counts and the run's folder."""
