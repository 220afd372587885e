"""A config while the rules fill it in, with the reason for each value."""

from typing import Any, TypeVar

from kilnlm.config.limits import check_limits
from kilnlm.config.model import ModelConfig
from kilnlm.config.resolved import Choice
from kilnlm.config.schema import Config
from kilnlm.config.shapes import LlamaShape
from kilnlm.config.values import Section

T = TypeVar("T")


class Draft:
    """Rules read `config`, and write through `choose`, which keeps what the user or a stored run set."""

    def __init__(self, config: Config) -> None:
        self.config = config.model_copy(deep=True)
        if not self.is_set("tokenizer"):
            self.config.tokenizer = None  # it may be given as `auto`
        self.choices: dict[str, Choice] = {}

    def choose(self, key: str, value: T, reason: str) -> T:
        """Set `key` unless it is set already. Returns the value that it then has."""
        if not self.is_set(key):
            self.override(key, value, reason)
        return getattr(*self._locate(key))

    def override(self, key: str, value: Any, reason: str) -> None:
        """For the few values that cannot stand as they were set. The reason is printed like any other."""
        check_limits({key: value})  # a transformers config comes in here, before the data is read
        section, name = self._locate(key)
        setattr(section, name, value)
        section.model_fields_set.add(name)  # pydantic 2.12 does not, for an architecture's own keys
        as_json = list(value) if isinstance(value, tuple) else value
        self.choices[key] = Choice(as_json, reason)

    def reopen(self, key: str) -> None:
        """Leave to the rules a value that was inherited."""
        section, name = self._locate(key)
        setattr(section, name, type(section).model_fields[name].default)
        section.model_fields_set.discard(name)

    def is_set(self, key: str) -> bool:
        section, name = self._locate(key)
        return name in section.model_fields_set and getattr(section, name) not in (None, "auto")

    def is_named(self, key: str) -> bool:
        """Set, or left open by a null."""
        section, name = self._locate(key)
        return name in section.model_fields_set

    def _locate(self, key: str) -> tuple[Section, str]:
        section, _, name = key.rpartition(".")
        if not section:
            return self.config, name
        self.config.model_fields_set.add(section)
        return getattr(self.config, section), name

    @property
    def shape(self) -> LlamaShape:
        """The model's sizes that are set so far, under Llama's names. The others read as None."""
        own = self.config.model.own
        return LlamaShape.model_construct(**{name: value for name, value in own.items() if value != "auto"})

    def validated_model(self) -> ModelConfig:
        """Raises the config's usual message where derived sizes clash with the user's."""
        return Config(model=self.config.model).model


def round_significant(value: float, digits: int = 2) -> float:
    """Derived values are printed and stored, so they are kept short."""
    return float(f"{value:.{digits}g}")
