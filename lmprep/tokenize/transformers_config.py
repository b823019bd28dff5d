"""What a brought tokenizer's own files for transformers say, to hand on in an export."""

import json
from pathlib import Path
from typing import Any

from lmprep.errors import LmprepError
from lmprep.tokenize.info import CONFIG_NAME

TEMPLATE_NAME = "chat_template.jinja"
TOKEN_MAP_NAME = "special_tokens_map.json"
CONFIG_FILES = (TOKEN_MAP_NAME, CONFIG_NAME, TEMPLATE_NAME)

TOKEN_KEYS = tuple(f"{role}_token" for role in ("bos", "eos", "pad", "unk", "sep", "cls", "mask"))
_OTHER_KEYS = ("chat_template", "padding_side", "truncation_side")


def _read(path: Path) -> dict[str, Any]:
    try:
        content = path.read_bytes().decode("utf-8-sig")
        if path.name == TEMPLATE_NAME:
            return {"chat_template": content}
        config = json.loads(content)
        kept = {key: config[key] for key in (*TOKEN_KEYS, *_OTHER_KEYS) if config.get(key)}
        objects = (key for key in TOKEN_KEYS if isinstance(kept.get(key), dict))
        return kept | {key: config[key]["content"] for key in objects}
    except (ValueError, AttributeError, KeyError) as error:
        raise LmprepError(f"cannot read {path} ({error}); correct or remove it") from None


def read_config(folder: Path) -> dict[str, Any]:
    """The tokens' roles and the chat template. Other keys can hold paths, or change the ids."""
    paths = [folder / name for name in CONFIG_FILES]
    return {key: value for path in paths if path.is_file() for key, value in _read(path).items()}
