"""Spiking activations, a decay path and windowed attention."""
