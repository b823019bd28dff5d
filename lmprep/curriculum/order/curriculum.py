"""A resolved recipe, its plan and its tokens: all that decides what a run sees."""

import os
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lmprep.curriculum.order.packings.base import HeldOutTokens
from lmprep.curriculum.order.packings.registry import PACKINGS
from lmprep.curriculum.order.pinning import pinned_sequence
from lmprep.curriculum.order.plan import ORDER_VERSION, Plan
from lmprep.curriculum.recipe.settings import Recipe, exact
from lmprep.errors import LmprepError, suggest
from lmprep.models.registry import resolve_model
from lmprep.shards.reader import Shards, TokenSequence
from lmprep.tokenize.info import TokenizerInfo

if TYPE_CHECKING:
    from lmprep.tokenize.loading import Tokenizer


class Curriculum:
    """Made by `planning.prepare`, or read back with `from_stored`. Shards open on first use.

    `plan.pins` holds what is known of each source without opening anything.
    """

    def __init__(
        self,
        recipe: Recipe,
        plan: Plan,
        *,
        homes: dict[str, Path],
        recipe_folder: Path,
        file_keys: Sequence[str],
        opened: Sequence[Shards] = (),
    ) -> None:
        self.recipe, self.plan = recipe, plan  # the recipe's `data.shards` are absolute
        self.homes = homes  # each source's shard folder; an amended recipe may no longer list it
        self.recipe_folder = recipe_folder  # where a user's model is looked for
        self.file_keys = list(file_keys)  # see `amending.inherit`
        self.packing = PACKINGS[plan.packing](plan, self.sequence)
        self.warnings: list[str] = []  # from `prepare`, for its caller to print once
        self._opened = {shards.folder.resolve(): shards for shards in opened}
        self._sequences: dict[tuple[str, str], TokenSequence] = {}

    def shards_of(self, source: str) -> Shards:
        if source not in self.homes:
            raise LmprepError(f"the plan has no source {source!r}; {suggest(source, self.homes)}")
        folder = self.homes[source]
        if folder not in self._opened:
            if not folder.exists():
                raise LmprepError(
                    f"the shards of {source!r} are no longer at {folder}. Put them back; or set "
                    "data.shards to where they are, and run `lmprep train RECIPE -o RUN "
                    "--stop-after 0`, which records that and trains nothing"
                )
            self._opened[folder] = Shards(folder)
        return self._opened[folder]

    @cached_property
    def shards(self) -> list[Shards]:
        """Every folder that holds one of the plan's sources."""
        return list(dict.fromkeys(map(self.shards_of, self.plan.sources)))

    def check_sizes(self) -> None:
        """Refuse shards with a missing or cut file."""
        for shards in self.shards:
            shards.check_sizes()

    @property
    def vocab_size(self) -> int:
        return self.plan.vocab_size

    @property
    def tokenizer_info(self) -> TokenizerInfo | None:
        """None if the shards were imported without a tokenizer."""
        return next((s.tokenizer_info for s in self.shards if s.tokenizer_info), None)

    @property
    def eod_id(self) -> int | None:
        return self.tokenizer_info.eod_id if self.tokenizer_info else None

    def tokenizer(self) -> "Tokenizer":
        return next((s for s in self.shards if s.tokenizer_info), self.shards[0]).tokenizer()

    def sequence(self, source: str, split: str = "train") -> TokenSequence:
        """A split as it was pinned. The training split includes any `val_tail`."""
        if (source, split) not in self._sequences:
            shards = self.shards_of(source)
            self._sequences[source, split] = pinned_sequence(shards, self.plan.pin(source), split)
        return self._sequences[source, split]

    def held_out(self, source: str) -> HeldOutTokens:
        """The source's `val_tail` if it gave one up, else its held-out split."""
        pin = self.plan.pin(source)
        if pin.tail_tokens:
            return HeldOutTokens(self.sequence(source), pin.tokens - pin.tail_tokens)
        return HeldOutTokens(self.sequence(source, "val"), 0)

    def warning_steps(self) -> dict[str, int]:
        """The step at which each source reaches `data.warn_epochs`, for those that do."""
        epochs, steps = exact(self.recipe.data.warn_epochs), {}
        for name in self.plan.sources:
            draws = -(-epochs * self.plan.units(name) // 1)
            if draws and (step := self.plan.step_of_draw(name, draws - 1)):
                steps[name] = step
        return steps

    def to_stored(self, folder: Path) -> dict[str, Any]:
        """Plain data for a manifest in `folder`, with every path relative to it."""

        def relative(path: Path | str) -> str:
            return os.path.relpath(path, base)

        base, recipe = folder.resolve(), self.recipe.model_dump(mode="json")
        recipe["data"]["shards"] = [relative(path) for path in self.recipe.data.folders]
        return {
            "recipe": recipe,
            "plan": self.plan.model_dump(mode="json"),
            "homes": {name: relative(path) for name, path in self.homes.items()},
            "recipe_folder": relative(self.recipe_folder),
            "file_keys": self.file_keys,
        }

    @classmethod
    def from_stored(cls, stored: dict[str, Any], folder: Path) -> "Curriculum":
        if (version := stored["plan"]["order_version"]) != ORDER_VERSION:
            raise LmprepError(
                f"{folder} has data order version {version}, and this lmprep knows version "
                f"{ORDER_VERSION}; upgrade lmprep"
            )
        recipe, recipe_folder = stored["recipe"], (folder / stored["recipe_folder"]).resolve()
        shards = [str((folder / path).resolve()) for path in recipe["data"]["shards"]]
        tables = {
            "data": recipe["data"] | {"shards": shards},
            "model": resolve_model(recipe["model"], recipe_folder),
        }
        return cls(
            Recipe.model_validate(recipe | tables),
            Plan.model_validate(stored["plan"]),
            homes={name: (folder / path).resolve() for name, path in stored["homes"].items()},
            recipe_folder=recipe_folder,
            file_keys=stored["file_keys"],
        )
