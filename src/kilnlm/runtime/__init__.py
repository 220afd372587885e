"""Errors, atomic files, the console, devices and ranks."""
