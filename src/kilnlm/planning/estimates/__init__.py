"""Estimates of the speed, memory, disk and time of a run."""
