"""The functions that `sprayerd.__all__` exports and that the CLI commands call."""

from os import PathLike

type StrPath = str | PathLike[str]
