"""Assigns every square metre under the boom to exactly one coverage class."""
