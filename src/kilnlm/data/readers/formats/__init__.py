"""One reader per file format, and the detection that chooses among them."""
