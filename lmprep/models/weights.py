"""A module's weights, as they are counted and stored: a tied one comes once."""

from torch import Tensor, nn

Weights = dict[str, Tensor]


def parameter_count(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def stored_names(state: Weights) -> dict[str, str]:
    """For each name, the first that its tensor has."""
    first: dict[int, str] = {}
    return {name: first.setdefault(id(tensor), name) for name, tensor in state.items()}


def distinct_weights(module: nn.Module) -> Weights:
    state = module.state_dict(keep_vars=True)
    return {name: state[name] for name in stored_names(state).values()}
