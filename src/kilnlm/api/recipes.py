"""`recipes`: the built-in set-ups."""

from kilnlm.config import files


def recipes() -> dict[str, str]:
    """The YAML text of each built-in recipe, by name. Its first line says what it is."""
    return files.recipes()
