"""A causal language model of transformers."""
