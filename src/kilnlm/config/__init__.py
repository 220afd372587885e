"""The config: its keys and their types, and how it is read from YAML files and recipes."""
