"""One module per command or group. Each defines `app` and imports its implementation lazily."""
