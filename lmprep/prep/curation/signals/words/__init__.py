"""Compiled code that splits texts into words, and counts words and their n-grams."""
