"""A compiled encoder that gives the same ids as the tokenizer libraries, many times faster.

Text is cut at places that no piece can span. It falls into chunks of a few bytes that encode
independently, and real text has about a hundred times fewer distinct chunks than chunks. So each
is worked out once and cached.

Start at `encoder`. It lays the documents out in a `batch`, has a rule from `cutting` mark where
chunks end, and runs `loop`, which takes each chunk's ids from the `cache`, or else from `bpe` or
`unigram`. Cutting, the cache and those two know nothing of each other.
"""
