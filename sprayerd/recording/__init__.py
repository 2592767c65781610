"""Writing and reading a job's recording."""
