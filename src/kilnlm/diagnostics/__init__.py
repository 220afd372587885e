"""`kilnlm doctor`: checks of a whole machine, in a process that may crash or hang."""
