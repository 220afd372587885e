"""The command line: arguments in, output out."""
