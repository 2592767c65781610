"""The file formats of a map."""
