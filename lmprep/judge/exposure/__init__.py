"""`find`: where a text is, and in which steps a model was trained on it."""
