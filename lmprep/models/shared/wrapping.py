"""What can be told of a module that lmprep did not write."""

from torch import nn

from lmprep.models.base import LanguageModel, Role
from lmprep.models.weights import parameter_count


class WrappedModel(LanguageModel):
    def __init__(self, net: nn.Module, vocab_size: int) -> None:
        super().__init__()
        self.net, self.vocab_size = net, vocab_size

    def roles(self) -> dict[str, Role]:
        """Told from the types of the layers: the head is the last one of vocabulary size."""
        layers = list(self.modules())
        linear = [layer for layer in layers if isinstance(layer, nn.Linear)]
        heads = [layer for layer in linear if layer.out_features >= self.vocab_size][-1:]
        known: dict[int, Role] = {id(layer.weight): "head" for layer in heads}
        for layer in layers:
            if isinstance(layer, nn.Embedding):
                known[id(layer.weight)] = "embedding"
        return {
            name: known.get(id(parameter), "matrix" if parameter.ndim == 2 else "other")
            for name, parameter in self.named_parameters()
        }

    def repeated_blocks(self) -> list[nn.Module]:
        """The members of the largest `nn.ModuleList` whose members are all of one class."""
        lists = [
            found
            for found in self.modules()
            if isinstance(found, nn.ModuleList)
            and len({type(block) for block in found}) == 1
            and not isinstance(found[0], nn.ModuleList | nn.ModuleDict)
        ]
        return list(max(lists, key=parameter_count, default=[]))
