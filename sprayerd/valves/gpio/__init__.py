"""Valves on the computer's own GPIO lines."""
