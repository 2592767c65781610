"""Model evaluation on labelled images. Does not import torch."""
