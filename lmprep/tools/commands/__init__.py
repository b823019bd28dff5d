"""The commands. Each parses its flags, makes one library call and prints the result.

A module here imports its stage inside the command, so that `--help` starts at once.
"""
