"""The operator's web page and its HTTP server."""
