"""Settings for every test: one thread a process, no telemetry, no cloud look-ups."""

import os

os.environ.update(
    OMP_NUM_THREADS="1",
    AWS_EC2_METADATA_DISABLED="true",
    HF_HUB_DISABLE_TELEMETRY="1",
    RAY_USAGE_STATS_ENABLED="0",
    WANDB_MODE="offline",
    WANDB_ERROR_REPORTING="false",
    GRADIO_ANALYTICS_ENABLED="False",
    GLOO_SOCKET_IFNAME="lo" if os.uname().sysname == "Linux" else "lo0",
)

import pytest
from click.testing import CliRunner
from hypothesis import settings

from lmprep.tools.cli import cli

settings.register_profile("lmprep", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("lmprep")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session")
def command():
    """Run `lmprep ARGS...` in this process. It must succeed, or with `fails=True` fail cleanly."""

    def run(*args, fails=False):
        result = CliRunner().invoke(cli, [str(arg) for arg in args], catch_exceptions=False)
        assert (result.exit_code != 0) == fails, result.output
        return result

    return run
