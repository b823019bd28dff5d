"""Where chunks end: one module a rule.

A rule has a method `cut(text)` that sets bits in `text.cuts`. It is compiled apart from the rest
of the encoder, so only the rule in use costs time to compile.
"""
