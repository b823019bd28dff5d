"""`lmprep init`: a first recipe."""
