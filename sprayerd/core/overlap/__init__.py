"""The map of the ground that a job has covered, and the overlap shut-off that reads it."""
