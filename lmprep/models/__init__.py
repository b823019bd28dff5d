"""The model families, a folder each. No `settings.py` imports torch, so `plan` need not."""
