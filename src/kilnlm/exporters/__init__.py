"""Models in the formats that other programs load."""
