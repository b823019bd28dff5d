"""Settings of a user's own model, named as `family = "package.module:build"`."""

import importlib
import importlib.util
import sys
from pathlib import Path
from typing import Any, ClassVar

from pydantic import ConfigDict, Field

from lmprep.errors import LmprepError
from lmprep.models.pretrained import Sizes, find_config, is_plain_export
from lmprep.models.settings import ModelSettings
from lmprep.storage.files import read_json
from lmprep.storage.records import added


class CustomSettings(ModelSettings):
    """Any other key of `[model]` is kept, and reaches the user's function in its `config`."""

    model_config = ConfigDict(extra="allow")
    WRAPPER_PREFIX: ClassVar[str] = "net."  # so that the user's own module loads an export

    preset: str = Field("", description="Passed to your function, if set.")
    pretrained: Any = added(
        None, description="An export to start from. Any value but a text is only passed on."
    )

    def brought_sizes(self, folder: Path) -> Sizes:
        """An export lacks some keys of a user's model, so none is taken from it."""
        try:
            config = read_json(find_config(self.pretrained, folder))
        except LmprepError as error:
            raise LmprepError(f"{error}. If the key is for your own function, rename it") from None
        if not is_plain_export(config):
            self.published_sizes(config, folder / self.pretrained)
        return {"vocab_size": config["model"].get("vocab_size") or config.get("vocab_size")}

    @property
    def module(self) -> str:
        return self.family.partition(":")[0]

    @property
    def function(self) -> str:
        return self.family.partition(":")[2]

    @property
    def width_for_rates(self) -> int:
        return 512  # a guess: the keys of a user's model can mean anything

    def config(self) -> dict[str, Any]:
        return self.model_dump(exclude={"family"} if self.preset else {"family", "preset"})

    def faults(self, *, vocab_size: int, seq_len: int) -> list[str]:
        # Only the top-level name: looking deeper would run the package's code, and so torch.
        package = self.module.partition(".")[0]
        if package in sys.modules or importlib.util.find_spec(package):
            return super().faults(vocab_size=vocab_size, seq_len=seq_len)
        return [
            f"model.family: cannot find the module {package!r}; put it beside the recipe or in "
            "the working directory, install it, or add its folder to PYTHONPATH"
        ]


def make_importable(recipe_folder: Path) -> None:
    """Let a user's model be found beside the recipe and in the working directory.

    The folders go last on the path, so that a stray file in them cannot hide a library.
    """
    for folder in (recipe_folder.resolve(), Path.cwd()):
        if str(folder) not in sys.path:
            sys.path.append(str(folder))
    importlib.invalidate_caches()
