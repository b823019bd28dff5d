"""Layers and losses that several families use."""
