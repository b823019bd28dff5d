"""Files to a corpus: readers, cleaning, duplicates and the held-out split."""
