"""Learn a byte-level BPE from passages of text, with the tokenizers library."""

from collections.abc import Sequence

import orjson
import tokenizers

from lmprep.errors import LmprepError
from lmprep.tokenize.byte_level import LETTERS
from lmprep.tokenize.conversion import byte_level_spec
from lmprep.tokenize.manifest import TokenizerSettings
from lmprep.tokenize.split_rules import SPLIT_RULES
from lmprep.tokenize.tokenizers_library import VERSION_1
from lmprep.tokenize.vocabulary import BUILT_IN, check_filled


def learn_byte_bpe(passages: Sequence[str], size: int, settings: TokenizerSettings) -> bytes:
    """A `tokenizer.json` that splits text as Llama 3 does."""
    if VERSION_1:
        raise LmprepError('byte-bpe is trained by tokenizers 0.x; run `pip install "tokenizers<1"`')
    special, pattern = [*BUILT_IN, *settings.special], SPLIT_RULES["llama3"].pattern
    untrained = byte_level_spec({"vocab": {}, "merges": []}, [], pattern)
    learner = tokenizers.Tokenizer.from_str(orjson.dumps(untrained).decode())
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=size, special_tokens=special, initial_alphabet=LETTERS, show_progress=False
    )
    learner.train_from_iterator(passages, trainer)
    check_filled(size, learner.get_vocab_size(), settings)
    return str(learner.to_str()).encode()
