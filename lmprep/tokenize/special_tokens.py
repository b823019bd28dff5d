"""The special tokens that the files beside a tokenizer name, read as transformers reads them."""

from collections.abc import Container
from pathlib import Path
from typing import Any

from lmprep.storage.files import read_json
from lmprep.tokenize.info import CONFIG_NAME
from lmprep.tokenize.spelling import END_OF_TEXT

_MAP_NAME, _ADDED_NAME = "special_tokens_map.json", "added_tokens.json"
_TEMPLATE_NAME = "chat_template.jinja"
SETTINGS_NAMES = (CONFIG_NAME, _MAP_NAME, _ADDED_NAME, _TEMPLATE_NAME)

_ROLES = ("pad_token", "unk_token", "sep_token", "cls_token", "mask_token")  # besides EOS and BOS

# A chat model's EOS ends a turn. Its base model was trained with the other token.
_DOCUMENT_ENDS = {
    "<|im_end|>": END_OF_TEXT,
    "<|end|>": END_OF_TEXT,
    "<|return|>": END_OF_TEXT,
    "<|eot_id|>": "<|end_of_text|>",
    "<|eot|>": "<|end_of_text|>",
    "<end_of_turn>": "<eos>",
}


def document_end(eos: str | None, vocabulary: Container[str]) -> str | None:
    base = _DOCUMENT_ENDS.get(eos or "")
    return base if base and base in vocabulary else eos


def _read(path: Path) -> dict[str, Any]:
    return read_json(path, "correct or remove it") if path.is_file() else {}


def _content(token: Any) -> str | None:
    content = token.get("content") if isinstance(token, dict) else token
    return content if isinstance(content, str) else None


class FolderSettings:
    """`tokenizer_config.json`, and the two files that older repositories have beside it."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        config, older = _read(folder / CONFIG_NAME), _read(folder / _MAP_NAME)
        self.values = older | config if "added_tokens_decoder" in config else config | older
        self.eos = _content(self.values.get("eos_token"))
        self.bos = _content(self.values.get("bos_token"))

    def for_exports(self) -> dict[str, Any]:
        """What an export hands on. The other keys can hold paths, or change the ids."""
        kept = {key: _content(self.values.get(key)) for key in _ROLES}
        for key in ("chat_template", "padding_side", "truncation_side"):
            kept[key] = self.values.get(key)
        if (template := self._folder / _TEMPLATE_NAME).is_file():
            kept["chat_template"] = template.read_bytes().decode(errors="replace")
        return {key: value for key, value in kept.items() if value}

    def special(self) -> list[str]:
        tokens = [value for key, value in self.values.items() if key.endswith("_token")]
        for key in ("additional_special_tokens", "extra_special_tokens"):
            tokens += self.values.get(key) or []
        return list(filter(None, map(_content, tokens)))

    def added(self) -> list[dict[str, Any]]:
        """The added tokens, each with at least its `id` and `content`."""
        if "added_tokens_decoder" in self.values:
            return [t | {"id": int(n)} for n, t in self.values["added_tokens_decoder"].items()]
        special = self.special()
        return [
            {"id": n, "content": t, "special": t in special, "normalized": t not in special}
            for t, n in _read(self._folder / _ADDED_NAME).items()
        ]
