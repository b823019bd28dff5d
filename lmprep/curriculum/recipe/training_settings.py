"""The recipe's tables that say how to train, and the combinations that are refused."""

from collections.abc import Callable
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, ConfigDict, Field, ValidationInfo, field_validator

from lmprep.errors import LmprepError
from lmprep.storage.records import Record, added
from lmprep.units import parse_count


def _count(value: Any) -> Any:
    try:
        return parse_count(value) if isinstance(value, str | float) else value
    except LmprepError as error:
        raise ValueError(str(error)) from None


def _lower_case(value: Any) -> Any:
    return value.lower() if isinstance(value, str) else value


Count = Annotated[
    int, Field(ge=1, strict=True), BeforeValidator(_count, json_schema_input_type=int | str)
]
Beta = Annotated[float, Field(ge=0, lt=1)]
OptimizerName = Literal["muon", "adamw", "adafactor", "adam8bit", "layerwise_sgd", "auto"]
CompileChoice = bool | Literal["auto"]


class _TrainingTable(Record):
    model_config = ConfigDict(allow_inf_nan=False)

    @field_validator("*", mode="before")
    @classmethod
    def _no_stray_boolean(cls, value: Any, info: ValidationInfo) -> Any:
        """pydantic would read `true` as the number 1."""
        wanted = cls.model_fields[str(info.field_name)].annotation
        if isinstance(value, bool) and wanted not in (bool, CompileChoice):
            raise ValueError("takes a value, not true or false")
        return value


class TrainSettings(_TrainingTable):
    """The budget, the batch, and how a step is computed."""

    tokens: Count | None = Field(None, description='Budget in tokens, such as "3B".')
    steps: Count | None = Field(None, description="Budget in steps.")
    epochs: int | None = Field(
        None, ge=1, description="Budget in epochs: every window is drawn exactly this often."
    )
    batch_size: int = Field(ge=1, description="Sequences per update, over all ranks.")
    micro_batch_size: int | None = Field(
        None,
        ge=1,
        description="Sequences at once on a device; never changes the data. "
        "Unset: on a GPU as many as fit, on a CPU 16,384 tokens' worth (2,048 for `hf`).",
    )
    device: Literal["auto", "cpu", "cuda"] = Field(
        "auto", description="`auto` is CUDA if present, else the CPU. A resume does not inherit it."
    )
    precision: Literal["auto", "fp32", "bf16", "fp16"] = Field(
        "auto",
        description="Type of the forward pass; weights stay fp32. `auto` is fp32 on a CPU, "
        "bf16 on a GPU that has it, else fp16 with loss scaling.",
    )
    compile: CompileChoice = Field(
        "auto", description="Use `torch.compile`. `auto` does for `gpt` on a GPU."
    )
    compile_mode: Literal["default", "reduce-overhead", "max-autotune-no-cudagraphs"] = Field(
        "default", description="The `mode` of `torch.compile`."
    )
    parallel: Literal["ddp", "fsdp"] = Field(
        "ddp", description="Under `torchrun`: copy the model to every rank, or shard it (FSDP2)."
    )
    activation_checkpointing: bool = Field(
        False, description="Recompute each block in the backward pass, to save memory."
    )

    @field_validator("compile", mode="wrap")
    @classmethod
    def _one_message(cls, value: Any, validate: Callable[[Any], Any]) -> Any:
        try:
            return validate(value)
        except ValueError:
            raise ValueError('takes true, false or "auto"') from None


class OptimizerSettings(_TrainingTable):
    """Peak rates and weight decay go by each parameter's role."""

    name: Annotated[OptimizerName, BeforeValidator(_lower_case)] = Field(
        "muon",
        description="`muon` takes the hidden matrices and leaves the rest to AdamW. "
        "`auto` is `adamw` if its state fits the device, else `adafactor`.",
    )
    lr: float = Field(3e-4, ge=0, description="Peak rate of the hidden matrices.")
    embedding_lr: float | None = Field(
        None, ge=0, description="Peak rate of the embedding, tied or not. Unset: `lr`."
    )
    head_lr: float | None = Field(
        None, ge=0, description="Peak rate of an untied output matrix. Unset: `lr`."
    )
    other_lr: float | None = Field(
        None, ge=0, description="Peak rate of gains, biases and kernels. Unset: as the head."
    )
    weight_decay: float = Field(0.0, ge=0, description="Of the hidden matrices.")
    embedding_weight_decay: float | None = Field(
        None, ge=0, description="Of the embedding and the head. Unset: `weight_decay`."
    )
    other_weight_decay: float = added(
        0.0, ge=0, description="Of gains, biases, kernels and whatever sets a model's dynamics."
    )
    defaults: Literal["family", "torch"] = added(
        "family", description="Where `betas` come from if left out; torch's are 0.9 and 0.999."
    )
    betas: tuple[Beta, Beta] = Field(
        (0.9, 0.95), description="For `adamw`, `adam8bit` and the AdamW side of `muon`."
    )
    eps: float = Field(1e-8, gt=0, description="For the same optimizers as `betas`.")
    momentum: Beta = Field(0.95, description="For `muon` and `layerwise_sgd`.")
    normalise: Literal["model", "block"] | None = added(
        None,
        description="For `layerwise_sgd`: divide by the size of the whole model's gradient, or of "
        "each block's. Unset: `block`.",
    )
    inherit_state: bool = Field(
        True, description="With `--from`: take over the moments and the clipping history."
    )


class ScheduleSettings(_TrainingTable):
    """One factor that scales every rate."""

    name: Literal["cosine", "linear", "constant", "wsd"] = Field(
        "wsd", description="The shape after the warm-up. `wsd` holds, then falls linearly."
    )
    warmup_steps: int = Field(
        0, ge=0, description="Step n of these has n / warmup_steps of the peak."
    )
    min_lr_ratio: float = Field(
        0.0, ge=0, le=1, description="Where the decay ends, as a fraction of the peak."
    )
    decay_fraction: float = Field(
        0.2, gt=0, le=1, description="For `wsd`: the final part of the run over which it falls."
    )


class GuardSettings(_TrainingTable):
    """Clipping, and what to do about a bad step."""

    clip_norm: float = Field(1.0, ge=0, description="Limit on the gradient's norm; 0 is none.")
    clip_percentile: float | None = Field(
        None,
        gt=0,
        le=100,
        description="Clip at this percentile of recent norms instead, once there are enough.",
    )
    clip_min_history: int = Field(
        100, ge=1, description="Norms needed before `clip_percentile` takes over."
    )
    clip_max_history: int = Field(500, ge=1, description="Recent norms that are kept for it.")
    z_loss: float = Field(
        0.0, ge=0, description="Weight of the squared log-partition; not in the reported loss."
    )
    spike_factor: float | None = Field(
        None,
        gt=1,
        description="Roll back when a loss is this many times the recent median. Unset: never.",
    )
    spike_loss: float | None = added(
        None, gt=0, description="Roll back when a loss is above this, after the warm-up."
    )
    skip_steps: int = Field(
        5, ge=1, description="Steps that a rollback passes over, ending with the offending one."
    )
    max_rollbacks: int = Field(5, ge=0, description="Rollbacks in a run before it gives up.")
    rollback_lr_factor: float = Field(
        0.5, gt=0, le=1, description="Each rollback multiplies every rate by this."
    )
    rollback_lr_floor: float = Field(
        0.125, gt=0, le=1, description="Rollbacks never lower the rates below this fraction."
    )
    max_nonfinite_steps: int = Field(
        5, ge=0, description="Non-finite steps in a row that are skipped; one more rolls back."
    )


class CheckpointSettings(_TrainingTable):
    """A run also saves when it starts, stops and ends."""

    every_steps: int = Field(1000, ge=0, description="Steps between saves; 0 is no periodic save.")
    keep: int = Field(3, ge=0, description="How many of the latest to keep; 0 keeps all.")
    keep_best: bool = Field(
        True,
        description="Evaluate at each periodic save, and keep the one with the lowest loss too.",
    )
    milestone_steps: int = Field(
        0, ge=0, description="Save at multiples of this, and keep those for good; 0 is none."
    )
    mirror: str | None = added(
        None, description="Copy each save to this folder, `s3://` URL or `hf://USER/REPO`."
    )


class EvalSettings(_TrainingTable):
    """Held-out loss is also measured when a run starts and ends."""

    every_steps: int = Field(
        500, ge=0, description="Steps between evaluations; 0 is only the first and the last."
    )
    windows: int = Field(64, ge=0, description="Held-out windows per source or text; 0 is none.")
    tasks: list[str] = added(
        [], description="Task files to score each time, as `[NAME=]PATH` relative to the recipe."
    )
    texts: list[str] = added(
        [], description="Files of outside text, likewise. Each is reported like a source."
    )
    shots: int = added(0, ge=0, description="Solved examples before each question of a task.")
    limit: int | None = added(None, ge=1, description="Score only each task's first examples.")


class LogSettings(_TrainingTable):
    """What goes to `metrics.jsonl` and to trackers."""

    every_steps: int = Field(10, ge=1, description="Steps between lines.")
    trackers: list[Literal["tensorboard", "wandb", "trackio"]] = Field(
        [], description="Where else to send the metrics."
    )


def combination_faults(
    train: TrainSettings, optimizer: OptimizerSettings, guard: GuardSettings
) -> list[str]:
    """The settings that cannot go together. Each message starts with a recipe key."""
    refused = [
        (
            train.parallel == "fsdp" and optimizer.name not in ("muon", "adamw", "auto"),
            f'train.parallel: "fsdp" does not support optimizer.name = "{optimizer.name}"; '
            'use "muon" or "adamw", or train.parallel = "ddp"',
        ),
        (
            guard.clip_min_history > guard.clip_max_history,
            f"guard.clip_min_history: {guard.clip_min_history} norms are never reached; "
            f"lower it, or raise guard.clip_max_history from {guard.clip_max_history}",
        ),
    ]
    return [message for applies, message in refused if applies]
