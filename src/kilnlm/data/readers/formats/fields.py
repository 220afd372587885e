"""Which field of a row holds the document, and how its text or its token ids become a record."""

from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kilnlm.config.data import LAST_VERSION_WITHOUT_CHAT, ReadOptions
from kilnlm.data.readers.formats.conversation_records import (
    MESSAGES_AS_TEXT,
    Columns,
    find_columns,
    has_role_paths,
)
from kilnlm.data.readers.formats.text_io import decode, is_valid
from kilnlm.data.readers.reader_messages import abbreviate
from kilnlm.data.readers.records import INPUT_IDS, Location, Skipped, TokenRow
from kilnlm.runtime.errors import UserError, did_you_mean

USUAL_NAMES = ("text", "content", "raw_content")
_NEVER_TEXT = ("id", "url", "blob_id", "doc_id", "uuid", "hash", "path")
TOKEN_COLUMNS = (INPUT_IDS, "labels", "attention_mask")
_FIELDS_SHOWN = 30
_IGNORED_LABEL = -100  # the convention of transformers


class TextField(NamedTuple):
    name: str
    guessed: bool = False  # chosen as the only one with text, and not for its name
    ignored_text: str | None = None  # a text field beside the input_ids that were chosen
    is_nested: bool = False  # `name` is a dotted path
    conversation: Columns = ()  # where the records are conversations
    ignored_conversation: bool = False  # the fields of one lie beside the text that was chosen


def matching_names(names: Iterable[str], wanted: str | None) -> list[str]:
    accepted = USUAL_NAMES if wanted is None else (wanted.strip().lower(),)
    return [name for name in names if name.strip().lower() in accepted]


def may_be_conversations(options: ReadOptions) -> bool:
    if options.conversations is not None:
        return options.conversations
    return options.text_field is None and options.pipeline_version > LAST_VERSION_WITHOUT_CHAT


def choose_field(
    holds_text: Mapping[str, bool],
    options: ReadOptions,
    file: str,
    find_nested_paths: Callable[[], list[str]] = list,
    head: bytes = b"",
    is_csv: bool = False,
) -> TextField:
    """`find_nested_paths` gives the dotted paths of the text that lies below the fields. `head` is a sample."""
    wanted = options.text_field
    if not may_be_conversations(options):
        return _choose_text_field(holds_text, wanted, file, find_nested_paths)

    def holds_messages(name: str) -> bool:
        if holds_text[name]:
            return MESSAGES_AS_TEXT.search(head.decode(errors="replace")) is not None
        return has_role_paths(name, find_nested_paths())

    columns = find_columns(holds_text, lambda name: options.conversations or holds_messages(name), wanted)
    has_text_field = INPUT_IDS in holds_text or any(
        holds_text[name] for name in matching_names(holds_text, None)
    )
    # Such as a `prompt` whose `response` is a class. In CSV, a short reply cannot be told from one.
    has_one_text = sum(holds_text.values()) == 1 and not any(
        holds_messages(name) or (is_csv and holds_text[name]) for _, name in columns
    )
    if columns and (options.conversations or not (has_text_field or has_one_text)):
        return TextField(columns[0][1], guessed=not options.conversations, conversation=columns)
    if options.conversations and not has_text_field:  # it may be text for replay or validation
        raise UserError(
            f"{file} has no fields of a conversation: messages, conversations, instruction and output, or prompt and "
            f"completion. Its fields are: {abbreviate(list(holds_text), _FIELDS_SHOWN) or 'none'}. Name its list of "
            "messages with data.text_field, or leave out data.conversations."
        )
    field = _choose_text_field(holds_text, wanted, file, find_nested_paths)
    return field._replace(ignored_conversation=bool(columns) and field.name != INPUT_IDS)


def _choose_text_field(
    holds_text: Mapping[str, bool], wanted: str | None, file: str, find_nested_paths: Callable[[], list[str]]
) -> TextField:
    if wanted is not None and wanted in holds_text:
        return TextField(wanted)
    matches = matching_names(holds_text, wanted)
    if wanted is None and INPUT_IDS in holds_text:
        return TextField(INPUT_IDS, ignored_text=next(iter(matches), None))
    matches = [name for name in matches if holds_text[name]] or matches
    if len(matches) == 1:
        return TextField(matches[0])
    texts = [name for name, is_text in holds_text.items() if is_text]
    if wanted is None and len(texts) == 1 and texts[0].strip().lower() not in _NEVER_TEXT:
        return TextField(texts[0], guessed=True)

    nested = [path for path in find_nested_paths() if path not in holds_text and "*" not in path]
    if wanted in nested:
        return TextField(wanted, is_nested=True)
    fields = f"Its fields are: {abbreviate(list(holds_text), _FIELDS_SHOWN) or 'none'}."
    if nested:
        fields += f" Nested in them are: {abbreviate(nested, _FIELDS_SHOWN)}."
    if wanted is not None:
        hint = did_you_mean(wanted, [*holds_text, *nested])
        raise UserError(f"{file} has no field {wanted!r}. {fields}{hint} Set data.text_field to one.")
    remedy = "Name it with --data.text_field, or read the file as it stands with --data.format text."
    raise UserError(f"Cannot tell which field of {file} holds the text. {fields} {remedy}")


def values_at(record: object, path: str) -> list[object]:
    """What lies at a dotted path, in order, through any lists on the way. Nulls are left out."""
    values = []
    pending = [(record, f"{path}.")]  # each with the rest of the path
    while pending:
        value, rest = pending.pop()
        if isinstance(value, list):
            pending.extend((item, rest) for item in reversed(value))
        elif not rest and value is not None:
            values.append(value)
        elif isinstance(value, dict):  # a key may hold dots itself
            keys = [key for key in reversed(value) if rest.startswith(f"{key}.")]
            pending.extend((value[key], rest[len(key) + 1 :]) for key in keys)
    return values


def to_text(value: object, location: Location) -> str | Skipped:
    """From a cell that is null, bytes or a list of paragraphs."""
    if value is None:
        return ""
    if isinstance(value, bytes):
        text = decode(value)
    elif isinstance(value, list) and all(isinstance(paragraph, str) for paragraph in value):
        text = "\n\n".join(value)
    else:
        return location.skip("not text")
    return text if is_valid(text) else location.skip("invalid Unicode", size=len(text))


def _to_integers(values: object) -> NDArray[np.int64]:
    array = np.asarray(values)  # a ValueError if ragged
    if array.ndim == 2 and len(array) == 1:  # a tokenizer's batch of one
        array = array[0]
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iub"):
        raise ValueError("not a list of integers")
    return array.astype(np.int64)


def to_token_row(row: Mapping[str, object], location: Location) -> TokenRow | Skipped:
    # A single number under `labels` is a class, and not a target per token.
    keys = [key for key in TOKEN_COLUMNS if key == INPUT_IDS or isinstance(row.get(key), list | np.ndarray)]
    try:
        arrays = {key: _to_integers(row.get(key)) for key in keys}
    except ValueError:
        return location.skip("ids that are not a list of whole numbers")
    ids = arrays[INPUT_IDS]
    if "labels" in arrays and len(arrays["labels"]) == len(ids) - 1:
        _refuse_shifted_labels(ids[1:], arrays["labels"], location)
    if any(len(array) != len(ids) for array in arrays.values()):
        return location.skip("labels or mask not as long as the ids")
    attended = arrays["attention_mask"] != 0 if "attention_mask" in arrays else slice(None)
    ids = ids[attended]
    if (ids < 0).any():
        return location.skip("negative ids")
    if "labels" not in arrays:
        return TokenRow(ids, None)
    labels = arrays["labels"][attended]
    loss_mask = labels != _IGNORED_LABEL
    if (labels != ids)[loss_mask].any():
        _refuse_shifted_labels(ids[1:], labels[:-1], location)
        remedy = f"Make each label its own id, or {_IGNORED_LABEL} for no loss, or remove the column."
        raise UserError(f"The labels at {location} differ from the input_ids. {remedy}")
    return TokenRow(ids, loss_mask)


def _refuse_shifted_labels(next_ids: NDArray[np.int64], labels: NDArray[np.int64], where: Location) -> None:
    loss_mask = labels != _IGNORED_LABEL
    if loss_mask.any() and (labels == next_ids)[loss_mask].all():
        remedy = f"Store labels equal to input_ids ({_IGNORED_LABEL} for no loss), or remove the column."
        raise UserError(f"The labels at {where} are already shifted, which kilnlm does itself. {remedy}")
