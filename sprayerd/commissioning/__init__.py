"""`init`, `check`, `doctor` and `calibrate`."""
