"""The commands. Each parses its flags, makes one library call and prints the result.

They call `lmprep.NAME`, which loads its stage on first use, so a command's `--help` needs no torch.
"""
