"""A byte model that groups bytes into patches and carries a memory."""
