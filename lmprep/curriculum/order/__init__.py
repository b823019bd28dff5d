"""The plan, and the order of the data that follows from it."""
