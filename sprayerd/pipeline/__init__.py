"""Frame selection, inference and the observers of a run: one path for `run` and `replay`."""
