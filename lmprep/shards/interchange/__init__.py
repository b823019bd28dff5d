"""Other tools' token files, in and out."""
