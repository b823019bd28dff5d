"""From the arguments of `ingest` to sources and their files."""
