"""Runs the controller on a virtual clock, over videos or a recording."""
