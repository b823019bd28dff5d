"""A selective state-space model."""
