"""The machine's pose and speed, from the speed sources."""
