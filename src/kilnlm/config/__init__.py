"""The typed config tree."""
