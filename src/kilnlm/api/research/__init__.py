"""The verbs that take many runs."""
