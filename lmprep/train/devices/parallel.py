"""How a model is placed and run: precision, recomputation, compilation, DDP or FSDP2."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from lmprep.curriculum.recipe.training_settings import TrainSettings
from lmprep.errors import LmprepError
from lmprep.models.base import LanguageModel
from lmprep.models.custom.model import CustomModel
from lmprep.train.devices.divergence import SameUse, check_buffers
from lmprep.train.devices.world import World

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def local_part(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def whole(tensor: Tensor) -> Tensor:
    """All of a tensor that may be sharded. Every rank must call this."""
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def placed_like(tensor: Tensor, like: Tensor) -> Tensor:
    """A whole tensor on the device of `like`; sharded as it is, if their shapes agree."""
    tensor = tensor.to(like.device)
    if isinstance(like, DTensor) and tensor.shape == like.shape:
        return distribute_tensor(tensor, like.device_mesh, like.placements, src_data_rank=None)
    return tensor


def choose_precision(choice: str, device: torch.device) -> str:
    if device.type != "cuda":
        return "fp32" if choice == "auto" else choice
    has_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
    if choice == "bf16" and not has_bf16:
        raise LmprepError('train.precision: this GPU has no bf16; use "fp16" or "auto"')
    return ("bf16" if has_bf16 else "fp16") if choice == "auto" else choice


def computing_in(precision: str, device: torch.device) -> torch.autocast:
    return torch.autocast(device.type, DTYPES[precision], enabled=precision != "fp32")


def _recompute(model: LanguageModel) -> None:
    if not model.repeated_blocks():
        raise LmprepError(
            "train.activation_checkpointing: the model has no blocks to recompute; keep them in "
            "an nn.ModuleList, or set this key to false"
        )
    for block in model.repeated_blocks():  # in place, so that parameters keep their names
        block.forward = partial(checkpoint, block.forward, use_reentrant=False)


def _wants_compiling(choice: bool | str, model: LanguageModel, device: torch.device) -> bool:
    if isinstance(choice, bool):
        return choice
    has_triton = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (7, 0)
    return has_triton and model.compiles_statically


@contextmanager
def compiler_advice() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if not isinstance(error, torch._dynamo.exc.ShortenTraceback):  # all faults of a backend
            raise
        cause = " ".join(str(error).strip().splitlines()[:2])
        raise LmprepError(
            f"train.compile: compiling failed ({cause}). It needs a C compiler and Python's "
            "headers, and on a CPU a C++ compiler; install those, or set train.compile = false"
        ) from error


@contextmanager
def using_tf32() -> Iterator[None]:
    """For the products that autocast leaves in fp32. The caller's setting is put back."""
    if torch.backends.cuda.matmul.fp32_precision == "tf32":
        yield
        return
    torch.set_float32_matmul_precision("high")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision("highest")


def _compile(model: LanguageModel, mode: str) -> None:
    """Block by block: they share one compiled graph, so depth adds no compile time."""
    torch._dynamo.config.recompile_limit = 64  # each growth and each batch shape is a new graph
    model.compile_loss = True
    for unit in model.repeated_blocks() or [model]:
        unit.forward = torch.compile(unit.forward, mode=mode)


def _shard(model: LanguageModel, world: World, precision: str) -> None:
    if scalars := [name for name, parameter in model.named_parameters() if not parameter.ndim]:
        raise LmprepError(
            f'train.parallel: "fsdp" cannot shard the scalar {scalars[0]}; give it the shape (1,)'
        )
    mesh = init_device_mesh(world.device.type, (world.size,))
    policy = MixedPrecisionPolicy()
    if precision != "fp32" and model.takes_half_weights:
        # Otherwise autocast's copy of every block's whole weights would stay until the backward
        # pass. The embedding is left in fp32, and with it the residual stream.
        policy = MixedPrecisionPolicy(DTYPES[precision], torch.float32, cast_forward_inputs=False)
    for block in model.repeated_blocks():  # each moves to the device only as it is sharded
        fully_shard(block, mesh=mesh, mp_policy=policy)
    fully_shard(model, mesh=mesh)


class Parallel:
    """`model` keeps its class and its names; `forward` is what a training step calls."""

    def __init__(self, model: LanguageModel, settings: TrainSettings, world: World) -> None:
        self.model, self.world = model, world
        self.precision = choose_precision(settings.precision, world.device)
        self.sharded = settings.parallel == "fsdp" and world.size > 1
        self.compiled = _wants_compiling(settings.compile, model, world.device)
        if self.compiled:  # first: dynamo would not look inside a recomputed call
            _compile(model, settings.compile_mode)
        if settings.activation_checkpointing:
            _recompute(model)
        self._replays_graphs = self.compiled and settings.compile_mode == "reduce-overhead"
        self.forward: nn.Module = model
        if self.sharded:
            _shard(model, world, self.precision)
            if model.may_skip_parameters:
                SameUse(model, world)
        else:
            model.to(world.device)
        if world.size > 1 and not self.sharded:
            self.forward = copies = DistributedDataParallel(
                model,
                gradient_as_bucket_view=True,
                find_unused_parameters=model.may_skip_parameters,
            )
            copies.broadcast_buffers = False  # as an argument, its name depends on torch's version

    def check_ranks_agree(self) -> None:
        """After a step's forward passes. The built-in families keep no state in buffers."""
        if self.world.size > 1 and isinstance(self.model, CustomModel):
            check_buffers(self.model, self.world)

    def autocast(self) -> torch.autocast:
        return computing_in(self.precision, self.world.device)

    def micro_batch(self, last: bool) -> AbstractContextManager[None]:
        """DDP shares gradients once a step. FSDP2 does so every time, so as to hold only shards."""
        if self._replays_graphs:
            self._keep_gradients_from_graphs()
        if isinstance(self.forward, DistributedDataParallel) and not last:
            return self.forward.no_sync()
        return nullcontext()

    def _keep_gradients_from_graphs(self) -> None:
        """A CUDA graph writes over its last outputs, and a first gradient may be one of those."""
        for parameter in self.model.parameters():
            if parameter.requires_grad and parameter.grad is None and not self.sharded:
                parameter.grad = torch.zeros_like(parameter)
        torch.compiler.cudagraph_mark_step_begin()

    @contextmanager
    def uncompiled(self) -> Iterator[None]:
        """For all but steps: shown more shapes, the compiler would make slower kernels for all."""
        self.model.compile_loss = False
        with torch.compiler.set_stance("force_eager") if self.compiled else nullcontext():
            yield
        self.model.compile_loss = self.compiled

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        self.model.eval()
        with torch.no_grad(), self.autocast(), self.uncompiled():
            yield
        self.model.train()
        if isinstance(self.model, FSDPModule):  # it stays whole until a backward pass
            self.model.reshard()
