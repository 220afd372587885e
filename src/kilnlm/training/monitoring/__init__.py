"""Watching a run: its metrics, the trackers that they go to, and loss spikes."""
