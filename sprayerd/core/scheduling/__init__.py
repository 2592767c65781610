"""Converts spans to timed valve edges. The valve process imports this, so it must not import numpy."""
