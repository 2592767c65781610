"""`rows`: protects the plants that stand in rows along the track, and sprays the others."""
