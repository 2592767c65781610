"""Valve drivers. The valve process imports these, so they must not import numpy or pydantic."""
