"""The field boundary and no-spray zones."""
