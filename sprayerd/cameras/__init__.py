"""Frame sources that timestamp each frame at its exposure."""
