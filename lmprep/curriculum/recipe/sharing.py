"""The settings that may leave the machine, in an export or to a tracker.

Free text can be a path, a URL or a secret, so only numbers, switches, fixed choices and names pass.
A key that is added later is thus private until somebody decides otherwise.
"""

from typing import Any

from pydantic import BaseModel

from lmprep.arguments import literal_choices

WITHHELD_KEY = "withheld_keys"  # how many keys of a user's own model were left out

_NAMES = ("family", "preset", "name", "config")  # the last is of `hf`, which drops its paths


def _texts(value: Any, *, keys: bool = False) -> set[str]:
    if isinstance(value, dict):
        return _texts([*value.values(), *(value if keys else ())], keys=keys)
    if isinstance(value, list):
        return {text for item in value for text in _texts(item, keys=keys)}
    return {value} if isinstance(value, str) else set()


def shared_settings(settings: BaseModel) -> dict[str, Any]:
    """A recipe, or one of its tables, as plain data without its free text."""
    fields = type(settings).model_fields
    shared: dict[str, Any] = {}
    for key, plain in settings.model_dump(mode="json").items():
        value = getattr(settings, key)
        if isinstance(value, BaseModel):
            shared[key] = shared_settings(value)
        elif isinstance(value, list) and value and isinstance(value[0], BaseModel):
            shared[key] = [shared_settings(item) for item in value]
        elif isinstance(value, dict) and any(isinstance(v, BaseModel) for v in value.values()):
            shared[key] = {name: shared_settings(item) for name, item in value.items()}
        elif key not in fields:  # of a user's own model
            if not _texts(plain, keys=True):
                shared[key] = plain
        elif key in _NAMES or _texts(plain) <= literal_choices(fields[key].annotation):
            shared[key] = plain
    if withheld := (settings.model_extra or {}).keys() - shared.keys():
        shared[WITHHELD_KEY] = len(withheld)
    return shared
