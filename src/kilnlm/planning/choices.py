"""A config being filled in, with the reason for each automatic choice."""

from typing import Any, TypeVar

from kilnlm.config.tree import FORMAT_VERSION, Config

T = TypeVar("T")


class Choices:
    def __init__(self, keys: dict[str, Any]) -> None:
        self.keys = dict(keys)
        self.reasons: dict[str, str] = {}

    def __getitem__(self, key: str) -> Any:
        """None for a key that is still open."""
        value = self.keys.get(key)
        return None if value == "auto" else value

    def fill(self, key: str, value: T, reason: str) -> T:
        """Set `key` unless it is set already. Returns the value that it then has."""
        if self[key] is None:
            self.keys[key], self.reasons[key] = value, reason
        return self[key]

    def config(self) -> Config:
        return Config(**self.keys | {"format_version": FORMAT_VERSION})

    def lines(self) -> list[str]:
        def shown(value: Any) -> str:
            if isinstance(value, list | tuple):
                return ",".join(map(shown, value))
            return str(value).lower() if isinstance(value, bool) else str(value)

        return [
            f"  {f'{key} = {shown(self.keys[key])}':<40} {reason}" for key, reason in self.reasons.items()
        ]
