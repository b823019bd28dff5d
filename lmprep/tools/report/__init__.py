"""`lmprep report`: one self-contained page about a run, a recipe, a corpus or shards."""
