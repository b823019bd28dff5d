"""Where a model runs: ranks, precision, sharding and memory."""
