"""Ready recipes for `lmprep init --preset`."""
