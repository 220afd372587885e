"""Which field of a record holds the document."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from kilnlm.data.readers.notices import some
from kilnlm.runtime.errors import UserError, did_you_mean

IDS = "input_ids"
USUAL = ("text", "content", "raw_content")
_NEVER_TEXT = frozenset({"id", "url", "blob_id", "doc_id", "uuid", "hash", "path"})


class NoTextField(UserError):
    """The records do not show where their text is."""


@dataclass(frozen=True)
class TextField:
    name: str
    guessed: bool = False
    """Chosen for being the only one with text, and not for its name."""
    passed_over: str | None = None
    """A field of text that the data's own ids were preferred to."""


def named(names: Iterable[str], wanted: str | None) -> list[str]:
    """The names that are `wanted`, or else usual ones, in any letter case."""
    accepted = USUAL if wanted is None else (wanted.strip().lower(),)
    return [name for name in names if name.strip().lower() in accepted]


def choose_field(holds_text: Mapping[str, bool], wanted: str | None, file: str) -> TextField:
    if wanted is not None and wanted in holds_text:
        return TextField(wanted)
    matches = named(holds_text, wanted)
    if wanted is None and IDS in holds_text:
        return TextField(IDS, passed_over=next(iter(matches), None))
    if len(matches) > 1:
        matches = [name for name in matches if holds_text[name]] or matches
    if len(matches) == 1:
        return TextField(matches[0])
    fields = f"Its fields are: {some(list(holds_text), 30) or 'none'}."
    if wanted is not None:
        remedy = did_you_mean(wanted, holds_text)
        raise NoTextField(f"{file} has no field {wanted!r}. {fields}{remedy} Set data.text_field to one.")
    texts = [name for name, is_text in holds_text.items() if is_text]
    if len(texts) == 1 and texts[0].strip().lower() not in _NEVER_TEXT:
        return TextField(texts[0], guessed=True)
    raise NoTextField(
        f"Cannot tell which field of {file} holds the text. {fields} Name it with --data.text_field, "
        "or read the file as it stands with --data.format text."
    )
