"""The `meta.pkl` of a nanoGPT export."""

import pickle

from lmprep.tokenize.base import Tokenizer
from lmprep.tokenize.spelling import END_OF_TEXT


def _spellings(tokenizer: Tokenizer) -> dict[int, str]:
    """Each id's text in the middle of a document: a decoder may drop the space that begins one."""
    sizes = tokenizer.token_bytes()
    texts = (tokenizer.decode([number]) for number in range(len(sizes)))
    anchor = next((n for n, text in enumerate(texts) if text.isascii() and text.isalnum()), None)
    before = [] if anchor is None else [anchor]
    skip = len(tokenizer.decode(before))
    spellings = {n: tokenizer.decode([*before, n])[skip:] for n in range(len(sizes))}
    eod_id = tokenizer.info.eod_id
    return spellings | {eod_id: spellings[eod_id] or END_OF_TEXT}  # as nanoGPT prints GPT-2's


def nanogpt_meta(vocab_size: int, tokenizer: Tokenizer | None) -> bytes:
    """`sample.py` joins `itos` to decode, and looks up each character of its prompt in `stoi`."""
    meta: dict[str, object] = {"vocab_size": vocab_size}
    if tokenizer:
        itos = dict.fromkeys(range(vocab_size), "") | _spellings(tokenizer)
        # Of two ids for one character the later wins, as byte pieces come before the trained ones.
        stoi = {text: n for n, text in itos.items() if len(text) == 1 and text != "\ufffd"}
        meta |= {"stoi": stoi, "itos": itos}
    return pickle.dumps(meta, 4)
