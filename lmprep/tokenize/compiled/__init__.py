"""A compiled encoder that gives the ids of stock SentencePiece, many times faster.

No piece spans two neighbouring characters that stand side by side in no piece. Cut at all such
places, a text falls into chunks of a few bytes that encode independently, and real text has
about a hundred times fewer distinct chunks than chunks. So each is worked out once and cached.

`tables` finds the cuts, `bpe` and `unigram` encode a chunk, `cache` keeps it, and `encoder` drives
them. The compiled functions index raw pointers, with no bounds checks.
"""
