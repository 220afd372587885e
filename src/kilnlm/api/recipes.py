"""`recipes`: the built-in set-ups."""

from kilnlm.config import yaml_files


def recipes() -> dict[str, str]:
    """The YAML text of each built-in recipe, by name. Its first line says what it is."""
    return yaml_files.recipes()
