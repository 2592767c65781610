"""Boundary and no-spray zone files."""
