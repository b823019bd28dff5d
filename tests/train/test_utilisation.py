"""What the log says of a run's speed, and how often a step waits for its device."""

from itertools import pairwise
from types import SimpleNamespace

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode
from torch.utils.flop_counter import FlopCounterMode
from torch.utils.weak import WeakIdKeyDictionary

import lmprep
from lmprep.curriculum.stream import BatchStream
from lmprep.train import session
from lmprep.train.learner import Learner
from lmprep.train.monitor import utilisation
from tests.train.helpers import train, write_recipe


def test_the_log_has_utilisation_and_the_wait_for_data(tmp_path, monkeypatch, capsys):
    """By a clock on which a batch takes 1 second and learning from it 3."""
    clock, batches, update = [0.0], BatchStream.__iter__, Learner.update

    def spend(seconds, result):
        clock[0] += seconds
        return result

    monkeypatch.setattr(session, "time", SimpleNamespace(perf_counter=lambda: clock[0]))
    monkeypatch.setattr(BatchStream, "__iter__", lambda s: (spend(1, b) for b in batches(s)))
    monkeypatch.setattr(Learner, "update", lambda *args: spend(3, update(*args)))
    monkeypatch.setattr(utilisation, "peak_flops", lambda device: 1e7)
    recipe = write_recipe(tmp_path, train={"steps": 2, "precision": "bf16"}, eval={"windows": 0})
    line = train(recipe, tmp_path / "run").metrics()[-1]

    model, ids = lmprep.load_model(tmp_path / "run")[0], torch.zeros(6, 16, dtype=torch.long)
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        model.logits(ids).sum().backward()
    assert line["flops_per_second"] == pytest.approx(counter.get_total_flops() / 4, rel=0.01)
    assert line["utilisation"] == pytest.approx(line["flops_per_second"] / 1e7, abs=1e-4)
    assert line["data_wait"] == 0.25
    shown = f"utilisation {line['utilisation']:.0%}  waiting for data 25%"
    assert shown in capsys.readouterr().err


def test_only_known_devices_have_a_peak():
    names = ["NVIDIA H100 PCIe", "NVIDIA H100 80GB HBM3", "NVIDIA A100-SXM4-40GB"]
    assert list(map(utilisation.peak_flops, names)) == [756e12, 989e12, 312e12]
    others = ["cpu", "NVIDIA RTX A1000", "NVIDIA A100-SXM4-40GB MIG 1g.5gb"]
    assert not any(map(utilisation.peak_flops, others))


class DeviceReads(TorchFunctionMode):
    """On a GPU would be: every float, whatever is sent to a device, and what is made of those."""

    READS = ("item", "tolist", "numpy", "cpu", "nonzero", "__bool__", "__int__", "__float__")

    def __init__(self):
        super().__init__()
        self.reads, self._sent = [], WeakIdKeyDictionary()

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result, name = func(*args, **kwargs or {}), func.__name__
        tensors = [arg for arg in args if isinstance(arg, torch.Tensor)]
        on_device = any(t in self._sent or t.is_floating_point() for t in tensors)
        if on_device and name in self.READS:
            self.reads.append(name)
        if name == "to" and any(isinstance(arg, torch.device) for arg in args):
            result, on_device = result.clone(), True
        if on_device and isinstance(result, torch.Tensor):
            self._sent[result] = True
        return result


@pytest.mark.parametrize("packing", ["windows", "bestfit"])
def test_a_step_reads_from_its_device_once(tmp_path, monkeypatch, packing):
    recipe = write_recipe(
        tmp_path,
        data={"packing": packing, "seq_len": 40},
        train={"steps": 4, "micro_batch_size": 4},
        eval={"windows": 0},
    )
    mode, counts, begin = DeviceReads(), [], session.Session.begin_step
    monkeypatch.setattr(
        session.Session, "begin_step", lambda s: counts.append(len(mode.reads)) or begin(s)
    )
    with mode:
        train(recipe, tmp_path / "run")
    assert [mode.reads[a:b] for a, b in pairwise(counts)] == [["tolist"]] * 3
