"""The rules behind the defaults. `planning/resolve.py` applies them in order."""
