"""Other names for the keys: the flags of the programs that people come from."""
