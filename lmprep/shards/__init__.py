"""A corpus to token shards: writer, manifest, reader and other tools' formats."""
