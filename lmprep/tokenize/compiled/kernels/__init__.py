"""The source of the machine code. It imports numba, so only `native` loads it, to compile.

`cuts` finds the chunks, `bpe` and `unigram` encode one, `lookup` caches it, and `loop` drives
them. Every array arrives as a raw pointer, with no bounds checks.
"""
