"""A resolved recipe, its plan and its tokens: all that decides what a run sees."""

import os
from collections.abc import Collection, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from lmprep.curriculum.order.kept_tokens import KeptTokens
from lmprep.curriculum.order.packings.base import HeldOutTokens
from lmprep.curriculum.order.packings.registry import PACKINGS
from lmprep.curriculum.order.pinning import origins_hash, pinned_sequence, tokenizer_hash
from lmprep.curriculum.order.plan import ORDER_VERSION, Plan
from lmprep.curriculum.recipe.settings import Recipe, exact
from lmprep.errors import LmprepError, suggest
from lmprep.models.registry import resolve_model
from lmprep.models.settings import as_stored
from lmprep.shards.checked_files import check_once
from lmprep.shards.manifest import RESTORE_SHARDS, SPLITS, TOKENIZER_FOLDER
from lmprep.shards.reader import Shards, TokenSequence
from lmprep.storage.manifests import FileRecord
from lmprep.tokenize.info import TokenizerInfo

if TYPE_CHECKING:
    from lmprep.tokenize.loading import Tokenizer


class TokenizerCopy(NamedTuple):
    """A run's tokenizer, in a checkpoint or in shards."""

    folder: Path
    info: TokenizerInfo
    bos: bool  # whether the run's documents begin with one


class Curriculum:
    """Made by `planning.prepare`, or read back with `from_stored`. Shards open on first use.

    `plan.pins` holds what is known of each source without opening anything. Shards that are not
    those of the plan are refused as they open; `check_tokens` also reads their files.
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
        self.origins: dict[str, str] = {}  # by source; see `pin_origins`
        self.took_weights = False  # with `--weights-only`, or a run that it branches from did
        self._tokenizer: Tokenizer | None = None
        self._sequences: dict[tuple[str, str], TokenSequence] = {}

    def shards_of(self, source: str) -> Shards:
        if source not in self.homes:
            raise LmprepError(f"the plan has no source {source!r}; {suggest(source, self.homes)}")
        folder = self.homes[source]
        if folder not in self._opened:
            if not folder.exists():
                raise LmprepError(
                    f"the shards of {source!r} are no longer at {folder}; put them back, or say "
                    "where they are with --shards PATH"
                )
            shards = Shards(folder)
            if not self.plan.fits_tokenizer(shards.vocab_size, tokenizer_hash([shards])):
                raise LmprepError(
                    f"{folder} was made with another tokenizer than this run's; restore the run's "
                    "shards, or say where they are with --shards PATH"
                )
            self._opened[folder] = shards
        return self._opened[folder]

    def move_sources(self, homes: dict[str, Path]) -> None:
        """Look for these sources in other folders. Call it before anything is opened."""
        moves = {str(old): str(homes[name]) for name, old in self.homes.items() if name in homes}
        folders = list(dict.fromkeys(moves.get(old, old) for old in self.recipe.data.folders))
        self.recipe = self.recipe.changed(data=self.recipe.data.changed(shards=folders))
        self.homes = {name: homes.get(name, old) for name, old in self.homes.items()}

    def find_sources_in(self, folders: Sequence[Path]) -> None:
        """Those that none of the folders holds stay where they were."""
        for folder in folders:
            if not (found := self.homes.keys() & Shards(folder).sources):
                raise LmprepError(
                    f"--shards: {folder} holds none of the run's sources, "
                    f"{', '.join(map(repr, self.homes))}; name the shards that it was trained on"
                )
            self.move_sources(dict.fromkeys(found, folder))

    @property
    def has_shards(self) -> bool:
        """Whether every source's folder is still there."""
        return all(home.exists() for home in self.homes.values())

    @cached_property
    def shards(self) -> list[Shards]:
        """Every folder that holds one of the plan's sources."""
        return list(dict.fromkeys(map(self.shards_of, self.plan.sources)))

    @property
    def drawn(self) -> list[str]:
        """The sources that some phase weights. The others are only evaluated."""
        return [name for name in self.plan.sources if name in self.plan.weighted]

    def check_tokens(
        self, trusted: Collection[str] = (), *, held_out_only: bool = False
    ) -> list[str]:
        """Refuse shards whose files have changed. Returns receipts, to pass as `trusted` later."""
        sequences = [] if held_out_only else [self.sequence(name) for name in self.drawn]
        sequences += [self.held_out(name).sequence for name in self.plan.sources]
        files: dict[Path, dict[str, FileRecord]] = {}
        for sequence in sequences:
            found = [span.reader.file for span in sequence.locate(0, sequence.tokens)]
            indexes = [part.index for _, part in sequence.placed_segments() if part.index]
            files.setdefault(sequence.folder, {}).update((f.path, f) for f in [*found, *indexes])
        return [
            check_once(folder, list(by_path.values()), RESTORE_SHARDS, trusted)
            for folder, by_path in files.items()
        ]

    def _origins_hash(self, source: str) -> str | None:
        return origins_hash([self.sequence(source, split) for split in SPLITS])

    def pin_origins(self) -> None:
        """For a run to store. It reads them all, which planning alone has no need to."""
        hashes = {name: self.origins.get(name) or self._origins_hash(name) for name in self.drawn}
        self.origins = {name: found for name, found in hashes.items() if found}

    def check_origins(self, source: str) -> None:
        pinned = self.origins.get(source)
        if pinned and self._origins_hash(source) not in (None, pinned):
            raise LmprepError(
                f"source {source!r} in {self.homes[source]} has this run's tokens, but from other "
                "input files or rows than when the run began. Restore the run's shards, or say "
                "where they are with --shards PATH"
            )

    @property
    def began_trained(self) -> bool:
        """Whether the first weights had seen data that the plan does not hold."""
        model = self.recipe.model
        pretrained = bool(model.pretrained) and not getattr(model, "from_scratch", False)
        return pretrained or self.took_weights

    @property
    def vocab_size(self) -> int:
        return self.plan.vocab_size

    @cached_property
    def tokenizer_copy(self) -> TokenizerCopy | None:
        """The shards', unless a checkpoint's is set. None for tokens imported without one."""
        try:
            found = [(s, s.tokenizer_info) for s in self.shards if s.tokenizer_info]
        except LmprepError:
            if self.plan.tokenizer_hash:
                raise
            return None
        if not found:
            return None
        shards, info = found[0]
        for name in self.drawn if info.bos_id is not None else ():
            self.sequence(name)  # shards that were made again may differ in `bos` alone
        bos = any(folder.manifest.settings.get("bos") for folder in self.shards)
        return TokenizerCopy(shards.folder / TOKENIZER_FOLDER, info, bos)

    @property
    def tokenizer_info(self) -> TokenizerInfo | None:
        return self.tokenizer_copy.info if self.tokenizer_copy else None

    @property
    def eod_id(self) -> int | None:
        return self.tokenizer_info.eod_id if self.tokenizer_info else None

    @property
    def begins_with_bos(self) -> bool:
        return bool(self.tokenizer_copy and self.tokenizer_copy.bos)

    def tokenizer(self) -> "Tokenizer":
        from lmprep.tokenize.loading import open_saved  # it loads numba, which planning never needs

        if (copy := self.tokenizer_copy) is None:
            raise LmprepError(
                "the run has no tokenizer, as its shards were imported without one; "
                "import them again with --tokenizer"
            )
        self._tokenizer = self._tokenizer or open_saved(copy.folder, copy.info)
        return self._tokenizer

    def sequence(self, source: str, split: str = "train") -> TokenSequence:
        """A split as it was pinned. The training split includes any `val_tail`."""
        if (source, split) not in self._sequences:
            shards = self.shards_of(source)
            self._sequences[source, split] = pinned_sequence(shards, self.plan.pin(source), split)
        return self._sequences[source, split]

    def held_out(self, source: str) -> HeldOutTokens:
        """The source's `val_tail` if any is left, else its held-out split; never trained text."""
        pin = self.plan.pin(source)

        def untrained(split: str, start: int) -> HeldOutTokens:
            whole, marks = self.sequence(source, split), pin.trained_on.get(split)
            if not marks:
                return HeldOutTokens(whole, start)
            return HeldOutTokens(KeptTokens(whole, start, marks), 0)

        if pin.tail_tokens and (tail := untrained("train", pin.tail_start)).tokens:
            return tail
        return untrained("val", 0)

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
            **({"origins": self.origins} if self.origins else {}),
            **({"took_weights": True} if self.took_weights else {}),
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
            "model": resolve_model(as_stored(recipe["model"]), recipe_folder),
        }
        curriculum = cls(
            Recipe.model_validate(recipe | tables),
            Plan.model_validate(stored["plan"]),
            homes={name: (folder / path).resolve() for name, path in stored["homes"].items()},
            recipe_folder=recipe_folder,
            file_keys=stored["file_keys"],
        )
        curriculum.origins = stored.get("origins", {})
        curriculum.took_weights = stored.get("took_weights", False)
        return curriculum
