"""Detectors, which map a frame to target and protect scores."""
