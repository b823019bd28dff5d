"""Tokenizer training, loading and the fast encoder."""
