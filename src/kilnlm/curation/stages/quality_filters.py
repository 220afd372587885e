"""Quality and repetition filters, after Gopher (arXiv 2112.11446), C4 (1910.10683) and FineWeb (2406.17557).

Their thresholds are for English web prose, and remove poems, manuals and whole scripts. These are looser, count words
in every script, and apply the English rules to English alone. Code has StarCoder's rules (2305.06161).
"""

import re
from functools import cache

import numpy as np

from kilnlm.config.cleaning import CleanConfig
from kilnlm.curation.reasons import Reason, Removal
from kilnlm.curation.stages.language import CODE
from kilnlm.curation.stages.words import Hashes, Words, is_among

_MIN_WORDS_FOR_STATISTICS = 50
_MIN_LINES_FOR_STATISTICS = 6

_MAX_MEAN_CODE_LINE_CHARS = 200
_MIN_ALPHANUMERIC_FRACTION = 0.2
_MAX_MEAN_WORD_CHARS = 20
_MAX_UNREPEATED_WORDS = 0.97
_MAX_MARKUP_FRACTION = 0.4
_MAX_HASHTAGS_PER_WORD = 0.15
_MAX_ELLIPSIS_LINES = 0.5
_MAX_NOTICE_WORDS = 80
_SHORT_LINE_BYTES = 24
_MAX_PUNCTUATED_LINES_OF_MENU = 0.12
_MAX_STOP_WORDS_OF_MENU = 0.2
_TOP_NGRAM_SIZES = (2, 3, 4)
_DUPLICATE_NGRAM_SIZE = 10
_LOOSE_REPETITION_LIMIT = 0.9
_MIN_SONG_LINES = 5
_MAX_VERSE_CHARS = 70
_MAX_SONG_CHARS = 3000

_STOP_WORDS = (
    "the be to of and that have with a an in is it for on as was are were at by this from or not but i you he she we "
    "they my his her our your their me him them no so if all will can has had do s t what when which who"
)
_SENTENCE_ENDS = tuple(
    ".,;:!?\"'\u2019\u201d\u2026\u2014\u3001\u3002\uff0c\uff01\uff1f\uff1b\u0964\u0965\u060c\u061f\u06d4"
)
_GARBLED = re.compile(
    "[\x00-\x07\x0e-\x1a\x80-\x9f\ue000-\uf8ff\ufffd]"
)  # controls, private use, replacement
# UTF-8 that was read as Windows-1252. Each spoils a word.
_CONTINUATION = f"[\x80-\xbf{bytes(range(0x80, 0xA0)).decode('cp1252', 'ignore')}]"
_MOJIBAKE = re.compile(f"[\xc2\xc3\xd0\xd1]{_CONTINUATION}|\xe0[\xa4-\xba]|[\xe2-\xe8]{_CONTINUATION}{{2}}")
_CHARS_PER_MOJIBAKE = 5
_TAG = re.compile(r"</?[A-Za-z][\w:.-]*(\s[^<>]{0,1000})?/?>")
_HASHTAG = re.compile(r"#[^\W\d]")
_FILLER = re.compile(r"(?i)\A.{0,200}lorem ipsum dolor sit amet", re.DOTALL)
_NOTICE = re.compile(
    r"(?is).{0,40}?\b(404\W+(\w+ ){0,2}not found|page (was )?not found|403\W+forbidden|access denied"
    r"|internal server error"
    r"|(enable|requires?) javascript|javascript is (disabled|required)|(we use|uses) cookies|checking your browser"
    r"|domain (name )?(is|may be) for sale|page you (requested|are looking for))"
)


@cache
def _stop_words() -> Hashes:
    return np.sort(Words(_STOP_WORDS).hashes)


def _lines(text: str) -> list[str]:
    return [line for line in map(str.strip, text.split("\n")) if line]


def judge_quality(text: str, words: Words, language: str, config: CleanConfig) -> Removal | None:
    if len(text) < config.min_bytes and (size := len(text.strip().encode())) < config.min_bytes:
        return Removal(Reason.TOO_SHORT, f"{size} bytes")
    mojibake = 0 if text.isascii() else len(_MOJIBAKE.findall(text))
    garbled = min(1, (len(_GARBLED.findall(text)) + _CHARS_PER_MOJIBAKE * mojibake) / len(text))
    if garbled > config.max_garbled:
        return Removal(Reason.GARBLED, f"{garbled:.0%} of the characters")
    lines = _lines(text)
    alphanumeric = words.lengths.sum() / max(1, sum(len(line) - line.count(" ") for line in lines))
    if alphanumeric < _MIN_ALPHANUMERIC_FRACTION:
        return Removal(Reason.FEW_LETTERS, f"{alphanumeric:.0%} of the characters are letters or digits")
    if language == CODE:
        mean_line = len(text) / len(lines)
        is_minified = mean_line > _MAX_MEAN_CODE_LINE_CHARS
        return Removal(Reason.MINIFIED, f"{mean_line:,.0f} characters a line") if is_minified else None
    return _judge_words(text, words, config) or _judge_prose(text, lines, words, language, config)


def _judge_words(text: str, words: Words, config: CleanConfig) -> Removal | None:
    markup = 1 - len(_TAG.sub("", text)) / len(text)
    if markup > _MAX_MARKUP_FRACTION:
        return Removal(Reason.MARKUP, f"{markup:.0%} of the text is tags")
    if (letters := np.average(words.has_letter, weights=words.lengths)) < config.min_letters:
        return Removal(Reason.FEW_LETTERS, f"{1 - letters:.0%} of the text is numbers")
    if (word_length := words.lengths.mean()) > _MAX_MEAN_WORD_CHARS:
        return Removal(Reason.GIBBERISH, f"{word_length:.0f} characters a word")
    # In any language that is written with spaces, some words recur.
    is_long = min(len(words), text.count(" ")) >= 2 * _MIN_WORDS_FOR_STATISTICS
    if is_long and len(np.unique(words.hashes)) > _MAX_UNREPEATED_WORDS * len(words):
        return Removal(Reason.GIBBERISH, "hardly a word recurs")
    hashtags = len(_HASHTAG.findall(text)) / len(words)
    if hashtags > _MAX_HASHTAGS_PER_WORD:
        return Removal(Reason.TEASERS, f"{hashtags:.0%} of the words are hashtags")
    return None


def _judge_prose(
    text: str, lines: list[str], words: Words, language: str, config: CleanConfig
) -> Removal | None:
    match = _FILLER.match(text) or (len(words) <= _MAX_NOTICE_WORDS and _NOTICE.match(text))
    if match:
        return Removal(Reason.PLACEHOLDER, match[0][-40:])
    stop_words = is_among(words.hashes, _stop_words()).mean()
    if len(lines) >= _MIN_LINES_FOR_STATISTICS:
        ellipses = sum(line.endswith(("...", "\u2026")) for line in lines) / len(lines)
        if ellipses > _MAX_ELLIPSIS_LINES:
            return Removal(Reason.TEASERS, f"{ellipses:.0%} of the lines end in an ellipsis")
        sizes = [len(line.encode()) for line in lines]
        short = sum(size for size in sizes if size <= _SHORT_LINE_BYTES) / sum(sizes)
        punctuated = sum(line.endswith(_SENTENCE_ENDS) for line in lines) / len(lines)
        # Verse has short lines too, but with punctuation or stop words.
        is_verse = punctuated > _MAX_PUNCTUATED_LINES_OF_MENU or stop_words > _MAX_STOP_WORDS_OF_MENU
        if short > config.max_short_lines and not is_verse:
            return Removal(Reason.MENU, f"{short:.0%} of the text")
    if language == "en" and len(words) >= _MIN_WORDS_FOR_STATISTICS and stop_words < config.min_stop_words:
        return Removal(Reason.KEYWORDS, f"{stop_words:.0%} of the words")
    return None


def judge_repetition(text: str, words: Words, language: str, config: CleanConfig) -> Removal | None:
    """A song repeats its refrain, and a program its like cases, so for them only the n-grams count, and loosely."""
    lines = _lines(text)
    is_song = len(set(lines)) >= _MIN_SONG_LINES and max(map(len, lines)) <= _MAX_VERSE_CHARS
    may_repeat = language == CODE or (is_song and len(text) <= _MAX_SONG_CHARS)
    if not may_repeat and len(lines) >= _MIN_LINES_FOR_STATISTICS:
        duplicate = 1 - sum(map(len, set(lines))) / sum(map(len, lines))
        if duplicate > config.max_duplicate_lines:
            return Removal(Reason.DUPLICATE_LINES, f"{duplicate:.0%} of the text")
    if len(words) < _MIN_WORDS_FOR_STATISTICS:
        return None
    ngrams = words.ngrams(_DUPLICATE_NGRAM_SIZE)
    duplicate = 1 - len(np.unique(ngrams)) / len(ngrams)
    if duplicate > max(config.max_duplicate_ngrams, _LOOSE_REPETITION_LIMIT if may_repeat else 0):
        return Removal(Reason.DUPLICATE_NGRAMS, f"{duplicate:.0%} of the {_DUPLICATE_NGRAM_SIZE}-grams")
    for size in () if may_repeat else _TOP_NGRAM_SIZES:
        _, counts = np.unique(words.ngrams(size), return_counts=True)
        covered = min(1, counts.max() * size / len(words))
        if covered > config.max_top_ngram:
            return Removal(Reason.DUPLICATE_NGRAMS, f"one {size}-gram is {covered:.0%} of the words")
    return None
