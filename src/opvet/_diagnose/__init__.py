"""From a case that fails to a finding: the smallest such case, its trigger, its pattern and its cure."""
