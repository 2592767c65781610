"""`sprayerd learn`: a model for a new crop from unlabelled images and a few taps, without torch."""
