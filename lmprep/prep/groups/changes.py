"""What a rerun may do to a stored corpus: append freely, overwrite and drop only when asked."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from lmprep.errors import LmprepError, listed
from lmprep.prep.corpus import CorpusManifest, CorpusSource, Group, ReadSettings, StoredInput
from lmprep.prep.groups.layout import Slot
from lmprep.prep.groups.survey import InputSurvey
from lmprep.prep.readers.base import InputFile

SHOWN = 12  # lines of each kind of notice
_FLAGS = {"text_fields": "--text-field", "kept_fields": "--keep-field"}
WAYS_OUT = "Pass --replace to overwrite it (runs on it may not resume), or choose another -o"


class OverwriteError(LmprepError):
    """The command would change what is stored, and was not told that it may."""


def refuse_lost_parts(old: CorpusManifest, new: CorpusManifest, cause: str) -> None:
    kept = {part.file.path for part in new.parts}
    if lost := [part.file.path for part in old.parts if part.file.path not in kept]:
        raise OverwriteError(f"{cause}. {WAYS_OUT}. These parts would change:{listed(lost, SHOWN)}")


def _option(name: str, value: object) -> str:
    flag = _FLAGS.get(name, "--" + name.replace("_", "-"))
    if value in (None, {}) or name == "exclude":
        return f"another {flag}" if value else f"no {flag}"
    return f"{flag} {','.join(value) if isinstance(value, list | dict) else value}"


def _other_flags(before: CorpusSource, now: CorpusSource, groups: list[Group]) -> Iterator[str]:
    """The stored options whose new values could give `groups` other documents."""
    for name in ReadSettings.model_fields:
        old, new = getattr(before.settings, name), getattr(now.settings, name)
        if name == "where_fields" or (name == "text_fields" and not old):  # text files have none
            continue
        if old != new:
            yield _option(name, old)
    taken = sum(group.text_bytes for group in groups if not group.held_out)
    was_cut = any(group.cut_at is not None for group in groups)
    if now.max_bytes != before.max_bytes and (was_cut or taken > (now.max_bytes or taken)):
        yield _option("max_bytes", before.max_bytes)


@dataclass(frozen=True)
class Rerun:
    """A command's inputs and settings beside those of the corpus `old`."""

    folder: Path
    old: CorpusManifest
    files: Mapping[str, Mapping[str, InputFile]]  # by source, then label
    replace: bool
    prune: bool

    def absent(self, group: Group) -> list[StoredInput]:
        return [each for each in group.inputs if each.file not in self.files.get(group.source, ())]

    def check_settings(self, sources: Mapping[str, CorpusSource]) -> None:
        for name in sorted(self.files.keys() & self.old.sources.keys()):
            groups = [group for group in self.old.groups if group.source == name]
            if flags := list(_other_flags(self.old.sources[name], sources[name], groups)):
                self._allow(f"the source {name!r} was stored with {' and '.join(flags)}", groups)

    def check_inputs(self, survey: InputSurvey) -> None:
        """Compare each stored input that is still there with what it was."""
        stored = {each.file: (each, group) for group in self.old.groups for each in group.inputs}
        changed = [
            label
            for label, now in survey.inputs_among(stored.keys()).items()
            if (now, self._file(stored[label][1], label).held_out)
            != (stored[label][0], stored[label][1].held_out)
        ]
        if changed:
            self._allow(
                "these inputs differ from the files that were stored under their names",
                [stored[label][1] for label in changed],
                ". To add files of the same names, give them another NAME=, or name the source's "
                f"earlier paths first:{listed(changed, SHOWN)}",
            )

    def check_renames(self, survey: InputSurvey, bare_folders: set[str]) -> None:
        """A file that has only moved would be stored a second time."""
        gone: dict[tuple[int | None, str], str] = {
            (each.size, each.hash): each.file
            for group in self.old.groups
            if group.source in self.files or self.old.sources[group.source].found_in in bare_folders
            for each in self.absent(group)
            if each.size
        }
        sizes = {size for size, _ in gone}
        stored = {each.file for group in self.old.groups for each in group.inputs}
        suspects = {
            label
            for files in self.files.values()
            for label, file in files.items()
            if label not in stored and file.location.size in sizes and _has_identity(file)
        }
        moved = [
            f"{gone[each.size, each.hash]} is now {each.file}"
            for each in survey.inputs_among(suspects).values()
            if (each.size, each.hash) in gone
        ]
        if moved and not self.prune:
            raise OverwriteError(
                f"{self.folder} already holds these files under other names. Give them their old "
                f"names, or pass --prune to drop the old ones:{listed(moved, SHOWN)}"
            )

    def check_outcome(self, new: CorpusManifest) -> None:
        """The last guard, for what shows only once read, such as a reader's newer rules."""
        if self.replace or (self.prune and any(map(self.absent, self.old.groups))):
            return
        cause = f"this command would now write other documents than {self.folder} holds"
        refuse_lost_parts(self.old, new, cause)

    def unsurveyed(self, slots: list[Slot]) -> list[Slot]:
        """The files that are in no slot, as they share a stored group with an absent one."""
        placed = {file.label for slot in slots for file in slot.files}
        return [
            Slot(source, [file], None)
            for source, files in self.files.items()
            for file in files.values()
            if file.label not in placed
        ]

    def _file(self, group: Group, label: str) -> InputFile:
        return self.files[group.source][label]

    def _allow(self, change: str, groups: list[Group], more: str = "") -> None:
        """Refuse, unless `groups` may be read again, and can be."""
        if not self.replace:
            raise OverwriteError(f"in {self.folder}, {change}. {WAYS_OUT}{more}")
        absent = list({each.file: None for group in groups for each in self.absent(group)})
        if absent and not self.prune:
            raise OverwriteError(
                f"in {self.folder}, {change}, and to redo that takes files that are not among the "
                f"inputs. Name them too, or pass --prune to drop them:{listed(absent, SHOWN)}"
            )


def _has_identity(file: InputFile) -> bool:
    return file.location.is_local or file.location.version is not None
