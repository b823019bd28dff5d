"""Has transformers make and load its models. No code is taken from a model's repository."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch

from lmprep.errors import LmprepError, listed, require
from lmprep.models.hf.config import Config, WeightCounts
from lmprep.progress import warn

Network = Any  # a `transformers.PreTrainedModel`


@contextmanager
def _transformers(failure: str) -> Iterator[Any]:
    """The library, without its own reports. Its errors have many types, and follow `failure`."""
    library = require("transformers", "hf")
    verbosity, had_bars = library.logging.get_verbosity(), library.logging.is_progress_bar_enabled()
    library.logging.set_verbosity_error()
    if not sys.stderr.isatty():  # its bar would fill a log
        library.logging.disable_progress_bar()
    try:
        yield library
    except (LmprepError, MemoryError):
        raise
    except Exception as error:
        reason = " ".join(str(error).split())[:300]
        raise LmprepError(f"model.pretrained: {failure} ({reason})") from error
    finally:
        library.logging.set_verbosity(verbosity)
        if had_bars:
            library.logging.enable_progress_bar()


def _configuration(library: Any, config: Config) -> Any:
    kind = config["model_type"]
    if kind not in library.CONFIG_MAPPING:
        raise LmprepError(
            f"model.pretrained: transformers {library.__version__} has no architecture {kind!r}, "
            "and lmprep runs no remote code; upgrade transformers, or name another model"
        )
    configuration = library.AutoConfig.for_model(**config)
    causal = type(configuration) in library.MODEL_FOR_CAUSAL_LM_MAPPING
    if not causal or getattr(configuration, "is_encoder_decoder", False):
        raise LmprepError(f"model.pretrained: {kind} is no causal language model; name one that is")
    return configuration


def new_network(config: Config, *, initialise: bool) -> Network:
    """In float32. Without `initialise`, which is slow, the weights are there to be overwritten."""
    with _transformers("transformers cannot build it; check its config.json") as library:
        from transformers.initialization import no_init_weights

        with nullcontext() if initialise else no_init_weights():
            network = library.AutoModelForCausalLM.from_config(
                _configuration(library, config), dtype=torch.float32, trust_remote_code=False
            )
        network.tie_weights()
        return network


def outline(config: Config) -> Network:
    """The model's names and shapes, in no memory."""
    with torch.device("meta"):
        return new_network(config, initialise=False)


def weight_counts(network: Network) -> WeightCounts:
    embedding, head = network.get_input_embeddings().weight, network.get_output_embeddings().weight
    parameters = sum(parameter.numel() for parameter in network.parameters())
    return WeightCounts(parameters, 0 if embedding is head else embedding.numel(), head.numel())


def published_network(config: Config, source: Path | str) -> Network:
    """With every weight from `source`, a folder or a Hub name."""
    failure = f"cannot read the weights of {source}; check that they are there, and whole"
    with _transformers(failure) as library:
        network, found = library.AutoModelForCausalLM.from_pretrained(
            source,
            config=_configuration(library, config),
            dtype=torch.float32,
            trust_remote_code=False,
            weights_only=True,
            ignore_mismatched_sizes=True,  # they are named below
            output_loading_info=True,
        )
    if absent := sorted({*found["missing_keys"], *(key for key, *_ in found["mismatched_keys"])}):
        raise LmprepError(
            f"model.pretrained: {source} lacks these weights, or has them in other shapes than "
            f"its config.json says; fetch it again, or name another model:{listed(absent, 5)}"
        )
    if unused := sorted(found["unexpected_keys"]):
        warn(f"the model has no place for these weights of {source}:{listed(unused, 5)}")
    return network
