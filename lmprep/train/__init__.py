"""The training loop, optimizers, guards, checkpoints, evaluation and models."""

import os

# Threads that spin while they wait take the cores from those that work, if the machine is busy.
# OpenMP reads this once, when torch is imported.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
