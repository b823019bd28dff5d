"""The language of a text, by py3langid, whose model comes inside its package."""

import functools
from typing import Any

import numpy as np
import polars as pl

_PASSAGES, _PASSAGE_CHARS = 4, 250  # spread over a long text, so that its header does not decide
_NO_LANGUAGE = "zxx"
_CHANCE = 0.02  # what the model gives a text in which it knows nothing


@functools.cache
def _identifier() -> Any:
    from py3langid.langid import MODEL_FILE, LanguageIdentifier

    model = LanguageIdentifier.from_model_file(MODEL_FILE, norm_probs=True)
    # Varieties without a two-letter code, such as Wu, would take half of Mandarin's probability.
    model.set_languages([code for code in model.labels if len(code) == 2 or code == _NO_LANGUAGE])
    model.nb_ptc = np.ascontiguousarray(model.nb_ptc)  # it is read by rows
    return model


def _sample(text: str) -> str:
    stride = len(text) // _PASSAGES
    if stride > _PASSAGE_CHARS:
        starts = range((stride - _PASSAGE_CHARS) // 2, stride * _PASSAGES, stride)
        text = " ".join(text[start : start + _PASSAGE_CHARS] for start in starts)
    return " ".join(text.split())


def _identify(text: str) -> tuple[str | None, float]:
    sample = _sample(text)
    if not any(map(str.isalpha, sample)):
        return None, 0.0
    language, probability = _identifier().classify(sample)
    is_known = language != _NO_LANGUAGE and probability > _CHANCE
    return (language, min(probability, 1.0)) if is_known else (None, 0.0)


def identify_languages(texts: pl.Series) -> pl.DataFrame:
    schema = {"lang": pl.String, "lang_score": pl.Float64}
    return pl.DataFrame([_identify(text) for text in texts], schema, orient="row")
