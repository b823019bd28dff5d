"""The search for the weights of a phase."""
