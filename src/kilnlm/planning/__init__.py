"""Derived defaults, and estimates of memory and time."""
