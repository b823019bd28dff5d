"""One reader for each format; each gives batches of records."""
