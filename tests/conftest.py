"""Settings for every test: one thread a process, no telemetry, no cloud look-ups."""

import os
import re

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
from hypothesis.internal.conjecture import providers

from lmprep.tools.cli import cli

settings.register_profile("lmprep", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("lmprep")
# Hypothesis also draws the constants of every module that is imported, so a test's examples would
# depend on the tests before it. It has no setting for that.
providers._get_local_constants = lambda: providers._local_constants


# What `make quick` leaves out: tests that start processes or servers, compile, or train many times.
# They are known by their file's name, by their own, or by `@pytest.mark.slow`.
SLOW_FILES = re.compile(
    "test_(reruns|faults|ranks|ray|remote|install|trackers|report|other_libraries"
    "|compiled|tally|training|running|mix|pipeline|held_out|json_pieces|machine|curate"
    "|compare|published|pinned|trace|mishaps|choosing|standing_alone|ready_recipes|exporting"
    "|gpu_paths|saving|conversations|find|contract|script_checkpoints|patterns|stored)"
)
SLOW_TESTS = re.compile("two_ranks|kill|process|without_torch")


def pytest_itemcollected(item):
    if SLOW_FILES.fullmatch(item.path.stem) or SLOW_TESTS.search(item.originalname):
        item.add_marker("slow")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session", autouse=True)
def receipts_outside_the_home_folder(tmp_path_factory):
    os.environ["LMPREP_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def command():
    """Run `lmprep ARGS...` in this process. It must succeed, or with `fails=True` fail cleanly."""

    def run(*args, fails=False):
        result = CliRunner().invoke(cli, [str(arg) for arg in args], catch_exceptions=False)
        assert (result.exit_code != 0) == fails, result.output
        return result

    return run
