"""Maps, reports and training data from recordings."""
