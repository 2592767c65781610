"""Measure the rig and write the results to the configuration."""
