"""Fakes of a sprayer's hardware, which trace the daemon's outputs."""
