"""Speed and position from a GNSS receiver."""
