"""Each camera's pose against the ground, and the height of the plants below it, measured from its frames."""
