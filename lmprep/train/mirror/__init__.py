"""`checkpoint.mirror`: a copy of the run folder in a place that outlasts the machine."""
