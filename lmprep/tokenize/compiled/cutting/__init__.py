"""Where chunks end.

A rule has a method `cut(text)` that sets bits in `text.cuts`. It is compiled apart from the rest
of the encoder, so only the rules in use cost time to compile.

- `added` cuts out the tokens that are matched before anything else.
- `splitting` cuts by any regular expression that `patterns` can read and `automata` can table.
- `neighbours` cuts where no piece can span, for models that do not split text themselves.
"""
