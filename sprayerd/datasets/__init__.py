"""Readers for the export formats of labelling tools."""
