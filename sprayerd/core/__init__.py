"""The pure core: one `step(event)`, with no I/O and no clock."""
