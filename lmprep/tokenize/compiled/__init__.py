"""A compiled encoder that gives the same ids as the tokenizer libraries, many times faster.

Text is cut at places that no piece can span. It falls into chunks of a few bytes that encode
independently, and real text has about a hundred times fewer distinct chunks than chunks. So each
is worked out once and cached.

`tables`, `cache` and `batch` make the arrays, `kernels` has the loops over them, `native` turns
those into machine code, and `encoder` puts it all together.
"""
