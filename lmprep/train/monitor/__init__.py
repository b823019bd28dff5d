"""What watches a run: logs, the display and trackers. None of it changes the weights."""
