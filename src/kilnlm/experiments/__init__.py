"""Many runs at once: sweeps over a grid of settings, and scaling laws."""
