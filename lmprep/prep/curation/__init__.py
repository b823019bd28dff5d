"""Which documents are left out: duplicates, and overlap with evaluation sets."""
