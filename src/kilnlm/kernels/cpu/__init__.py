"""Hand-written CPU kernels. Each has a plain twin in `layers.py` or `loss.py`, and is tested against it."""
