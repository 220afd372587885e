"""What a Python program adds to a run: callbacks, an optimizer, a schedule."""
