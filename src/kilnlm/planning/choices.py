"""A config being filled in, with the reason for each automatic choice."""

from typing import TYPE_CHECKING, Any, TypeVar

from kilnlm.config.schema import FORMAT_VERSION, Config

if TYPE_CHECKING:
    from kilnlm.planning.speed import Speed

T = TypeVar("T")


class Choices:
    def __init__(self, keys: dict[str, Any]) -> None:
        self.keys = dict(keys)
        self.reasons: dict[str, str] = {}
        self.is_new = True
        """False for a run that is resumed."""
        self.speed: Speed | None = None
        """Measured where there is a budget."""
        self.elapsed = 0.0
        """Of the budget, on rank 0's clock, so that all ranks choose alike."""
        self.least_vocabulary = 0
        """The ids of the model that this one is built from, if any."""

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
        return [choice_line(key, self.keys[key], reason) for key, reason in self.reasons.items()]


def _shown(value: Any) -> str:
    if isinstance(value, list | tuple):
        return ",".join(map(_shown, value))
    if isinstance(value, str) and (value.startswith("{") or value.split() != [value]):
        return "{...}" if value.startswith("{") else repr(value)
    return str(value).lower() if isinstance(value, bool) else str(value)


def choice_line(key: str, value: Any, reason: str) -> str:
    return f"  {f'{key} = {_shown(value)}':<40} {reason}"
