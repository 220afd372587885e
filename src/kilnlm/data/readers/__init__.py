"""From a path to its documents: `discovery.py` lists the files, and `file_input.py` reads each one."""
