"""What a run leaves behind: its report, and a folder for each finding."""
