"""The real-time process that owns the valve drivers."""
