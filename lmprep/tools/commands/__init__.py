"""The commands. Each parses its flags, makes one library call and prints the result.

They call `lmprep.NAME`, which loads its stage on first use, so `--help` does not wait for torch.
"""
