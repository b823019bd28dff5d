"""Made-up text, and small tokenizers trained on it by the libraries themselves."""

import io
import json
import random
from functools import cache

import numpy as np
import pyarrow as pa
from hypothesis import strategies as st
from sentencepiece import SentencePieceTrainer

# Texts that tokenizers tend to damage.
AWKWARD = [
    "if x:\n    y\tz\r\n",
    "  a  b  ",
    "x\u00b2\ufb01\u00a0e\u0301",
    "a\u2581b",
    "a\0b",
    "\U0001f600",
    "a</s>b<s><unk><pad><|user|><0x41>",
]

_WORDS = [
    *"the then there other bother ab abab aab banana nana 000 100 naïve été".split(),  # noqa: SIM905
    *[
        "中文",
        "文中",
        "中中文字",
        "𝄞𝄞",
        "--",
        "---",
        "-----",
        "();",
        "\n",
        "\n\n",
        "\n\t",
        "  ",
        "    ",
    ],
]
_RARE = ["\0", "\U0001f600", "ж", "\u2585", "\ufffd", "\ufeff", "\r\n", "<s>", "</s>", "<0x41>"]

texts = st.lists(
    st.one_of(
        st.sampled_from([*_WORDS, *_RARE, " "]),
        st.text("ab-0 中文", max_size=40),
        st.text(max_size=3),
    ),
    max_size=30,
).map(lambda parts: "".join(parts).replace("\u2581", ""))


def made_up_text(words, seed=0, rare=False):
    chooser = random.Random(seed)
    choices = _WORDS + _RARE * rare

    def word():
        if chooser.random() < 0.3:
            return chooser.choice(["a", "b", "-", " ", "0", "中", "ab", "na"]) * chooser.randint(
                1, 9
            )
        return chooser.choice(choices)

    return "".join(word() + chooser.choice(["", " "]) for _ in range(words))


@cache
def stock_model(model_type="bpe", **options):
    """The bytes of a `.model`, lossless unless `options` say otherwise."""
    defaults = {
        "vocab_size": 500,
        "hard_vocab_limit": False,
        "normalization_rule_name": "identity",
        "remove_extra_whitespaces": False,
        "add_dummy_prefix": False,
        "allow_whitespace_only_pieces": True,
        "byte_fallback": True,
        "num_threads": 1,
        "minloglevel": 2,
    }
    model = io.BytesIO()
    SentencePieceTrainer.train(
        sentence_iterator=(made_up_text(40, seed) for seed in range(100)),
        model_writer=model,
        model_type=model_type,
        **defaults | options,
    )
    return model.getvalue()


def encode_each(tokenizer, documents, bos=False):
    """`encode_documents`, as a list of ids for each document."""
    ids, lengths = tokenizer.encode_documents(pa.array(documents, pa.large_string()), bos=bos)
    assert ids.dtype == tokenizer.dtype
    assert lengths.sum() == len(ids)
    return [each.tolist() for each in np.split(ids, np.cumsum(lengths))[:-1]]


def write_json_tokenizer(folder, model, special=(), config=None, **parts):
    """A `tokenizer.json` written by hand, so that it does not depend on the library's version."""
    vocab = model["vocab"]
    ids = vocab if isinstance(vocab, dict) else {piece: n for n, (piece, _) in enumerate(vocab)}
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False}
    added = [{"id": ids[token], "content": token, "special": True} | flags for token in special]
    folder.mkdir(exist_ok=True)
    spec = {"version": "1.0", "added_tokens": added, "model": model} | parts
    (folder / "tokenizer.json").write_text(json.dumps(spec))
    if config is not None:
        (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder / "tokenizer.json"


def write_word_level(folder, largest_id, **options):
    """`wN` has id N, and `</s>` has id 0."""
    vocab = {"</s>": 0} | {f"w{number}": number for number in range(1, largest_id + 1)}
    model = {"type": "WordLevel", "vocab": vocab, "unk_token": "<unk>"}
    options = {"special": ["</s>"], "pre_tokenizer": {"type": "WhitespaceSplit"}} | options
    return write_json_tokenizer(folder, model, **options)


def write_byte_level(folder, **options):
    """Like GPT-2's: id = byte, then " t", "he", " the", and two special tokens."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = [byte for byte in range(256) if byte not in printable]
    vocab = {chr(b if b in printable else 256 + others.index(b)): b for b in range(256)}
    vocab |= {"Ġt": 256, "he": 257, "Ġthe": 258, "<s>": 259, "</s>": 260}
    level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
    model = {"type": "BPE", "vocab": vocab, "merges": ["Ġ t", "h e", "Ġt he"]}
    options = {"special": ["<s>", "</s>"], "pre_tokenizer": level, "decoder": level} | options
    return write_json_tokenizer(folder, model, **options)
