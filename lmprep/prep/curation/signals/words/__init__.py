"""Compiled code that splits texts into words and lines, and counts words and their n-grams."""
