"""Before a source is read: stop where two readings of its files are plausible, and say what was inferred."""

from collections import defaultdict

from kilnlm.config.data import FIRST_PIPELINE_VERSION, Source
from kilnlm.data.readers.file_input import MIN_RECORDS_TO_JUDGE, MOSTLY_LEFT_OUT, FileInput
from kilnlm.data.readers.formats.fields import TextField
from kilnlm.data.readers.reader_messages import abbreviate, say_files, stop_in_doubt
from kilnlm.data.readers.records import INPUT_IDS
from kilnlm.data.readers.text_share import TextTally
from kilnlm.runtime import notices
from kilnlm.runtime.arithmetic import ceil_div
from kilnlm.runtime.errors import UserError

# Below these shares of the text, a field is not chosen unasked.
_MIN_SHARE_OF_GUESSED_FIELD = 0.5
_MIN_SHARE_OF_NAMED_FIELD = 0.1
_MIN_CHARS_LEFT_OUT = 500  # less says nothing against a field that is named for its text

_FILES_SAMPLED = 16  # for each field; the others are judged as they are read
_RECORD_FILES_SAMPLED = 128  # where each file is one record
_RECORD_FILE_CHARS_SAMPLED = 1 << 24
_FIXTURE_FRACTION = 0.1  # files with less of a source's bytes, such as test fixtures, do not stop it


def check_reading(files: list[FileInput], source: Source) -> None:
    total_bytes = sum(file.size for file in files)

    def ask(question: str, about: list[FileInput]) -> None:
        if sum(file.size for file in about) < _FIXTURE_FRACTION * total_bytes:
            notices.warn(question)
        else:
            stop_in_doubt(question, source)

    chats = [file for file in files if file.has_conversations]
    if others := [file for file in files if chats and file.size and not file.has_conversations]:
        raise UserError(
            f"{source.path} holds both conversations ({abbreviate(chats)}) and other data ({abbreviate(others)}). "
            "Give each kind its own --data, as with a glob."
        )
    doubts = {file: doubt for file in files if (doubt := file.format().doubt)}
    if doubts:
        ask(next(iter(doubts.values())), list(doubts))

    by_field: dict[TextField, list[FileInput]] = defaultdict(list)
    for file in files:
        if field := file.format().field:
            by_field[field].append(file)
    for field, group in by_field.items():
        if field.conversation:
            _warn_of_text_beside_conversations(group[0], field)
            continue
        if field.name != INPUT_IDS:
            name, tally = _tally_worst(group, field, source)
            question, left_out = _doubt_field(tally, name, source), _explain_text_left_out(tally, name)
            if question:
                ask(question, group)
            elif left_out and source.text_field is None:
                notices.warn(f"{left_out} To read another field, set data.text_field.")
            elif left_out:
                notices.note(left_out)
            elif tally.has_unsampled_fields and source.text_field is None:
                hint = "Most of its bytes are in other columns, too large to check for text."
                notices.note(f"Reading the field {field.name!r} of {name}. {hint}")
            for file in group:
                file.warns_of_text_left_out = not (question or left_out) or not file.is_local
        _say_field(field, group, source)

    overriding = [file for file in files if file.format().overrides_encoding]
    say_files("Reading", "file{} as UTF-8, and not as data.encoding", overriding)
    inline = [file for file in files if file.format().has_inline_separators]
    if inline and source.separator is None:
        notices.note(
            f"<|endoftext|> stands within lines of {abbreviate(inline)}, where it ends no document. "
            "It is learnt as text, unless data.parse_special_tokens is set."
        )
    _say_unused_keys(files, source)


def _warn_of_text_beside_conversations(file: FileInput, field: TextField) -> None:
    """It may be the passage that the prompts ask about."""
    tally = TextTally(field.name, is_guessed=True, stride=1)
    file.tally_start(tally)
    # `text` usually repeats the conversation, and a bare list of messages has the other two.
    read = {name for _, name in field.conversation} | {"text", "content", "value"}
    for path, chars in tally.share().left_out.most_common():
        if path.partition(".")[0] not in read and chars > max(
            _MIN_CHARS_LEFT_OUT, tally.chars * MOSTLY_LEFT_OUT
        ):
            notices.warn(
                f"The field {path!r} of {file.name} holds {chars / tally.chars:.0%} of its text, and is no part of the "
                "conversations. If the replies depend on it, move it into the prompt."
            )


def _tally_worst(group: list[FileInput], field: TextField, source: Source) -> tuple[str, TextTally]:
    """Of the sampled files, the one whose field holds least. Files of few records are judged together."""
    has_records = [file for file in group if not file.format().single_value]
    single_values = [file for file in group if file.format().single_value]
    together = TextTally(field.name, is_guessed=field.guessed, stride=1)
    tallies = []
    for file in _evenly(has_records, _FILES_SAMPLED):
        tally = TextTally(field.name, is_guessed=field.guessed, stride=1)
        # A cache entry of the first version lacks these warnings.
        if file.tally_start(tally) and source.pipeline_version > FIRST_PIPELINE_VERSION and file.is_local:
            file.may_differ_from_first_version = True
        if tally.records >= MIN_RECORDS_TO_JUDGE:
            tallies.append((file.name, tally))
        elif tally.records:
            file.tally_start(together)
    for file in _evenly(single_values, _RECORD_FILES_SAMPLED):
        if together.chars < _RECORD_FILE_CHARS_SAMPLED:
            file.tally_start(together)
    tallies.append((group[0].name if len(group) == 1 else source.path, together))
    return min(tallies, key=lambda pair: (pair[1].share().fraction_beside_rival, not pair[1].is_label()))


def _evenly(files: list[FileInput], at_most: int) -> list[FileInput]:
    return files[:: max(1, ceil_div(len(files), at_most))]


def _doubt_field(tally: TextTally, name: str, source: Source) -> str | None:
    if source.text_field is not None:
        return None
    share = tally.share()
    is_outweighed = share.fraction_beside_rival < _MIN_SHARE_OF_GUESSED_FIELD
    if tally.is_guessed:
        is_small = is_outweighed
    else:
        is_outweighed = is_outweighed and share.left_out.total() >= _MIN_CHARS_LEFT_OUT
        is_small = is_outweighed and share.fraction_beside_rival < _MIN_SHARE_OF_NAMED_FIELD
    if is_small:
        reason = f"{tally.field!r} holds {share.fraction:.0%} of it, and {share.describe_left_out()}"
    elif tally.is_label() and (tally.is_guessed or is_outweighed):
        reason = f"{tally.field!r} repeats a few words, as a label does"
    elif tally.is_identifier() and tally.is_guessed and tally.field != "text":  # bare strings have that name
        reason = f"{tally.field!r} holds only numbers, hashes or URLs"
    else:
        return None
    remedy = (
        "Name the field with --data.text_field; a dotted path such as messages.content names nested text."
    )
    return f"Cannot tell which field of {name} holds the text: {reason}. {remedy}"


def _explain_text_left_out(tally: TextTally, name: str) -> str | None:
    share = tally.share()
    if share.fraction_beside_rival >= MOSTLY_LEFT_OUT or share.left_out.total() < _MIN_CHARS_LEFT_OUT:
        return None
    return (
        f"Most of the text of {name} is left out: {tally.field!r} holds {share.fraction:.0%} of it, and "
        f"{share.describe_left_out()}."
    )


def _say_field(field: TextField, files: list[FileInput], source: Source) -> None:
    table = files[0].format().table
    if field.guessed and table and not table.header_lines:
        hint = "If its first line is a header, set data.header_line to 1."
        notices.note(f"Reading column {field.name} of {source.path}, its only one with text. {hint}")
    elif field.guessed and field.name != "text":
        hint = " If its first line is no header, set data.header_line to 0." if table else ""
        notices.note(f"Reading the field {field.name!r} of {source.path}, its only one with text.{hint}")
    if field.ignored_conversation:
        notices.warn(
            f"Reading the field {field.name!r} of {source.path} as plain text, though it holds conversations too. "
            "To learn those, set data.conversations to true."
        )
    if field.ignored_text:
        hint = f"To tokenize its text instead, set data.text_field to {field.ignored_text}."
        notices.note(f"Reading the {field.name} of {source.path}. {hint}")
    wrappers = [file for file in files if file.format().is_wrapper]
    say_files("Reading", "file{} of one JSON object as a document for each item of its list", wrappers)


def _say_unused_keys(files: list[FileInput], source: Source) -> None:
    """They may be meant for another source, or the format may have been mistaken."""
    keys = [
        key
        for key in ("text_field", "delimiter", "header_line", "quoting")
        if getattr(source, key) is not None
    ]
    if keys and source.format is None and all(file.format().kind == "text" for file in files):
        hint = "If it is JSON or CSV, set data.format."
        notices.note(f"{source.path} is read as plain text, to which data.{keys[0]} does not apply. {hint}")
