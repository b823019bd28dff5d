"""`checkpoint.mirror`, from what the user wrote to what a run stores."""

import re
from pathlib import Path

from lmprep.curriculum.recipe.tables import Table, inner_table, value_text
from lmprep.errors import LmprepError

_URL = re.compile(r"(\w+)://(.*@)?([^?#]*)(.*)", re.DOTALL)  # scheme, credentials, place, query
_PLACES = {"s3": r"[\w.-]+(/[^/]+)*", "hf": r"[\w.-]+/[\w.-]+"}


def written_mirror(table: Table) -> str | None:
    """From an unchecked recipe. A value that is not text is refused with the other keys."""
    text = inner_table(table, "checkpoint").get("mirror")
    return text if isinstance(text, str) else None


def has_credentials(text: str) -> bool:
    return bool((url := _URL.fullmatch(text)) and (url[2] or url[4]))


def mirror_location(text: str, recipe_folder: Path) -> str:
    """An absolute folder, or a URL without credentials."""
    if not (url := _URL.fullmatch(text)):
        return str((recipe_folder / Path(text).expanduser()).resolve())
    scheme, place = url[1].lower(), url[3].rstrip("/")
    if scheme not in _PLACES or not re.fullmatch(_PLACES[scheme], place):
        raise LmprepError(
            "checkpoint.mirror: should be a folder, s3://BUCKET/PREFIX or hf://USER/REPO "
            f"(got {value_text(f'{scheme}://{place}')})"
        )
    return f"{scheme}://{place}"


def settle_mirror(table: Table, recipe_folder: Path, faults: list[str]) -> None:
    """Replace what was written with its location, before anything can show or store the former."""
    if (text := written_mirror(table)) is None:
        return
    table["checkpoint"]["mirror"] = None
    try:
        table["checkpoint"]["mirror"] = mirror_location(text, recipe_folder) if text else None
    except LmprepError as error:
        faults.append(str(error))
