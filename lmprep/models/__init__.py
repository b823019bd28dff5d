"""The model families, a folder each; docs/models.md says how to add one.

No `settings.py` imports torch, so `plan` need not.
"""
