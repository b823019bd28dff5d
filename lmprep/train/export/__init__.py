"""A trained model, for other tools."""
