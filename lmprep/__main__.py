"""`python -m lmprep`, which is also how `torchrun` starts the trainer."""

from lmprep.tools.cli import main

if __name__ == "__main__":
    main()
