"""Converts observations to the spans that each nozzle should spray."""
