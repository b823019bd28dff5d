"""Keys that act only beside certain values of another key, and are refused elsewhere."""

from typing import NamedTuple

from lmprep.curriculum.recipe.settings import Recipe
from lmprep.curriculum.recipe.tables import WrittenKeys, value_text


class Need(NamedTuple):
    """A key of the same table, and the values of it that are needed; none stands for any."""

    key: str
    values: tuple[object, ...] = ()

    def is_met(self, table: object) -> bool:
        value = getattr(table, self.key)
        return value in self.values if self.values else value is not None

    def __str__(self) -> str:
        choices = " or ".join(map(value_text, self.values))
        return f"{self.key} = {choices}" if choices else f"{self.key} is set"


_ADAM = Need("name", ("adamw", "adam8bit", "muon", "auto"))

NEEDS = {
    ("data", "min_tokens"): Need("packing", ("documents",)),
    ("data", "crop"): Need("packing", ("documents",)),
    ("data", "stream_windows"): Need("packing", ("streams",)),
    ("train", "compile_mode"): Need("compile", (True,)),
    ("optimizer", "normalise"): Need("name", ("layerwise_sgd",)),
    ("optimizer", "betas"): _ADAM,
    ("optimizer", "eps"): _ADAM,
    ("optimizer", "momentum"): Need("name", ("muon", "layerwise_sgd")),
    ("schedule", "min_lr_ratio"): Need("name", ("cosine", "linear", "wsd")),
    ("schedule", "decay_fraction"): Need("name", ("wsd",)),
    ("guard", "clip_min_history"): Need("clip_percentile"),
    ("guard", "clip_max_history"): Need("clip_percentile"),
}


def idle_keys(recipe: Recipe) -> list[tuple[str, str]]:
    """The table and name of each key that has no effect in this recipe."""
    return [where for where, need in NEEDS.items() if not need.is_met(getattr(recipe, where[0]))]


def idle_key_faults(recipe: Recipe, written: WrittenKeys, parent: Recipe | None) -> list[str]:
    """One for each key that the user wrote in vain. `parent` is the recipe that this continues."""
    faults = []
    for name, key in idle_keys(recipe):
        table, need = getattr(recipe, name), NEEDS[name, key]
        value = getattr(table, key)
        # A `--set` that makes another choice also sets aside the file's keys for the old one.
        superseded = written.overrides(name, need.key) and not written.overrides(name, key)
        stored = (
            parent is not None
            and (name, key) in idle_keys(parent)
            and value == getattr(getattr(parent, name), key)
        )
        # A default asks for nothing. A schedule has none of its own: they follow from the model.
        default = name != "schedule" and value == type(table).model_fields[key].default
        if written.has(name, key) and not (superseded or stored or default):
            faults.append(f"{name}.{key}: it has no effect unless {name}.{need}; remove it")
    stored_rate = parent is not None and parent.optimizer.head_lr == recipe.optimizer.head_lr
    if not stored_rate and (fault := tied_head_fault(recipe)) and recipe.model.ties_head:
        faults.append(fault)
    return faults


def tied_head_fault(recipe: Recipe) -> str | None:
    """The fault if the model has no head of its own, which then cannot have a rate of its own."""
    optimizer = recipe.optimizer
    actual = optimizer.lr if optimizer.embedding_lr is None else optimizer.embedding_lr
    defaults = recipe.training_defaults(steps=1)
    if optimizer.head_lr in (None, actual, defaults["optimizer"].get("head_lr")):
        return None
    return (
        f"optimizer.head_lr: this model's head is its embedding, whose rate is {actual:g}; set "
        "optimizer.embedding_lr in its place, or optimizer.other_lr for gains and biases"
    )
