"""The splits on which the figures were measured: one list of images for each public data set."""
