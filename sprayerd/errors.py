"""The exception type that is reported to users without a traceback."""


class SprayerError(Exception):
    """An error that the user can correct. The message names the cause and, where known, the fix."""
