"""Other tools' token files: how to tell them apart and where their tokens are."""
