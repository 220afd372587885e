"""Why a document is removed, and the stage that each reason belongs to."""

from enum import StrEnum
from typing import NamedTuple


class Reason(StrEnum):
    NO_DOCUMENT = "not a document"
    EMPTY = "empty"
    UNSUPPORTED = "unsupported format"
    UNREADABLE = "unreadable"
    DAMAGED = "damaged"
    ENCRYPTED = "encrypted"
    SCANNED = "scanned PDF"
    OVER_LIMIT = "over a limit"
    BOILERPLATE = "only repeated lines"
    LANGUAGE = "other language"
    CODE = "source code"
    TOO_SHORT = "too short"
    GARBLED = "garbled"
    MARKUP = "markup"
    FEW_LETTERS = "few letters"
    GIBBERISH = "gibberish"
    MENU = "short lines"
    KEYWORDS = "few stop words"
    TEASERS = "hashtags or ellipses"
    PLACEHOLDER = "placeholder or error page"
    MINIFIED = "minified code or data"
    DUPLICATE_LINES = "repetitive lines"
    DUPLICATE_NGRAMS = "repetitive n-grams"
    CONTAMINATED = "overlaps validation"
    EXACT_DUPLICATE = "exact duplicate"
    NEAR_DUPLICATE = "near duplicate"


class Removal(NamedTuple):
    reason: Reason
    detail: str = ""
    """The figure, or the other document, that decided it."""


class Stage(NamedTuple):
    name: str
    reasons: tuple[Reason, ...]
    way_out: str


READING_FAILURES = (
    Reason.UNSUPPORTED,
    Reason.UNREADABLE,
    Reason.DAMAGED,
    Reason.ENCRYPTED,
    Reason.SCANNED,
    Reason.OVER_LIMIT,
)
"""These may hide good text, so the user is told of each."""

_QUALITY = (
    Reason.TOO_SHORT,
    Reason.GARBLED,
    Reason.MARKUP,
    Reason.FEW_LETTERS,
    Reason.GIBBERISH,
    Reason.MENU,
    Reason.KEYWORDS,
    Reason.TEASERS,
    Reason.PLACEHOLDER,
    Reason.MINIFIED,
)

STAGES = (
    Stage("extraction", (Reason.NO_DOCUMENT, Reason.EMPTY, *READING_FAILURES), "Convert those files"),
    Stage("repeated lines", (Reason.BOILERPLATE,), "--clean.repeated_lines 0 turns it off"),
    Stage("language", (Reason.LANGUAGE, Reason.CODE), "Check --languages and --clean.code"),
    Stage("quality", _QUALITY, "--clean.quality false turns it off"),
    Stage(
        "repetition",
        (Reason.DUPLICATE_LINES, Reason.DUPLICATE_NGRAMS),
        "--clean.repetition false turns it off",
    ),
    Stage(
        "decontamination",
        (Reason.CONTAMINATED,),
        "If your files hold many documents each, split them with --data.separator. "
        "Else check --val, or raise --clean.overlap_words",
    ),
    Stage("exact duplicates", (Reason.EXACT_DUPLICATE,), "--clean.exact_duplicates false turns it off"),
    Stage("near duplicates", (Reason.NEAR_DUPLICATE,), "--clean.near_duplicates false turns it off"),
)
"""In the order in which they see a document."""
