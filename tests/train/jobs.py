"""What `helpers.train_on_ranks` starts on each rank."""

import json
import sys

from lmprep.train.devices.world import join_world
from lmprep.train.training import train_model

if __name__ == "__main__":
    jobs = json.loads(sys.argv[1])
    on_gpu = any("train.device=cuda" in job.get("overrides", ()) for job in jobs)
    with join_world("cuda" if on_gpu else "cpu"):
        for job in jobs:
            train_model(**job)
