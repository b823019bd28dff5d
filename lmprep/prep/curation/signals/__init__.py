"""Quantities that are computed from a text, for rules and expressions to test."""
