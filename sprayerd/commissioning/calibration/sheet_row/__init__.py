"""Calibrates every camera of a boom at once, from one short drive over a row of printed sheets."""
