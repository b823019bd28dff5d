"""Gated attention, with convolutions that widen during training."""
