"""A corpus to shards."""
