"""How tokenizers spell their pieces, and how pieces are made of each other."""

import re
from collections.abc import Collection, Container

END_OF_TEXT = "<|endoftext|>"
BYTE_PIECES = [f"<0x{byte:02X}>" for byte in range(256)]  # as SentencePiece names them
UTF8_BYTES = [*range(0xC0), *range(0xC2, 0xF5)]  # the others occur in no text


def halves(piece: str, pieces: Container[str]) -> list[tuple[str, str]]:
    """Each two of `pieces` that together spell `piece`, the shortest left one first."""
    return [
        (piece[:cut], piece[cut:])
        for cut in range(1, len(piece))
        if piece[cut:] in pieces and piece[:cut] in pieces
    ]


def any_of(tokens: Collection[str]) -> str:
    """A pattern whose `split` gives stretches and tokens in turn, as the libraries find them."""
    return f"({'|'.join(map(re.escape, sorted(tokens, key=len, reverse=True))) or '(?!)'})"
