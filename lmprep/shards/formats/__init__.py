"""The files in a shards folder, one module for each."""
