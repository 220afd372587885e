"""From what the user gave to a resolved config, and estimates of its memory and time."""
