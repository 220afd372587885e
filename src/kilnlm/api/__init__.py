"""The verbs: the only place that wires the parts together. Those that need no torch do not import it."""
