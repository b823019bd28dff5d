"""The default family: a decoder in the shape of Qwen3."""
