"""Several runs on the same text and tasks, with the uncertainty of their differences."""
