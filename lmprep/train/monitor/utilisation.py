"""How much of its devices' arithmetic a run puts to use: the model FLOPs utilisation."""

from typing import NamedTuple

from lmprep.models.weights import parameter_count
from lmprep.train.learner import Learner
from lmprep.train.learner_setup import device_name, vocabulary_weights

# Dense, in half precision, as NVIDIA states them. The first that is in the device's name counts.
PEAK_TFLOPS = {
    "H100 PCIe": 756,
    "H100 NVL": 835,
    "H200 NVL": 835,
    "H100": 989,
    "H200": 989,
    "A100": 312,
}


def peak_flops(device: str) -> float | None:
    """None for a device that is not listed, and for a slice of one."""
    known = (1e12 * peak for name, peak in PEAK_TFLOPS.items() if f" {name}" in device)
    return None if "MIG" in device or "RTX" in device else next(known, None)


class Arithmetic(NamedTuple):
    token_flops: int  # forward and back; the optimizer and recomputation are no useful work
    peak_flops: float | None  # a second, of all ranks together

    @classmethod
    def of(cls, learner: Learner, seq_len: int) -> "Arithmetic":
        model, world = learner.model, learner.world
        multiplied = parameter_count(model) - vocabulary_weights(model)[0]
        peak = None if learner.parallel.precision == "fp32" else peak_flops(device_name(world))
        token_flops = 6 * multiplied + model.settings.attention_flops(seq_len)
        return cls(token_flops, peak and peak * world.size)

    def utilisation(self, tokens_per_second: float) -> float | None:
        if self.peak_flops is None:
            return None
        return round(tokens_per_second * self.token_flops / self.peak_flops, 4)
