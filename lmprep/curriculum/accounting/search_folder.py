"""What the folder of a mixture search holds.

DIR/search.json      what is searched; a rerun must ask for the same
DIR/runs/NAME/       the proxies and the confirming runs, all ordinary runs
DIR/claims/NAME/     locks, by which several processes share the work
DIR/recipe.toml      the recipe with the proposed weights
DIR/manifest.json    the result
"""

from typing import Any, ClassVar

from lmprep.storage.manifests import FileRecord, Manifest

SEARCH_NAME = "search.json"
RUNS_NAME = "runs"
CLAIMS_NAME = "claims"


class SearchManifest(Manifest):
    KIND: ClassVar[str] = "search"
    MADE_BY: ClassVar[str] = "lmprep mix"

    result: dict[str, Any]  # what `mix` returns
    recipe_file: FileRecord
    withheld_file: FileRecord | None  # the list that the recipe names
    recipe_folder: str  # of the recipe that was searched, relative to this folder

    def stored_files(self) -> list[FileRecord]:
        return list(filter(None, [self.recipe_file, self.withheld_file]))
