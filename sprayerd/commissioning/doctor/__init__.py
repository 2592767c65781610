"""Diagnostics of the computer and the rig, with suggested fixes. No valve device is opened."""
