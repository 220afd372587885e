"""Language identification, by Google's CLD2, whose model is compiled into the library."""

import re

import pycld2

from kilnlm.runtime.errors import UserError, did_you_mean

UNKNOWN = "und"
CODE = "code"
"""Stands in for the language of source code."""

_SAMPLE_CHARS = 20_000
_SAMPLE_PARTS = 4
_MAX_GUESSED_CHARS = 300
# CLD2 raises an error at control characters and noncharacters.
_NONCHARACTERS = "".join(chr(plane << 16 | code) for plane in range(17) for code in (0xFFFE, 0xFFFF))
_REFUSED = re.compile(f"[\x00-\x08\x0b\x0e-\x1f\x7f-\x9f\ufdd0-\ufdef{_NONCHARACTERS}]")
# CLD2's outdated codes, and those that it does not tell apart.
_USUAL_CODES = {"iw": "he", "jw": "jv", "nb": "no", "fil": "tl", "un": UNKNOWN, "xx": UNKNOWN}


def _usual_code(tag: str) -> str:
    """`zh-Hant` and `pt_BR` as `zh` and `pt`."""
    code = re.split("[-_]", tag.strip().lower())[0]
    return _USUAL_CODES.get(code, code)


def identify_language(text: str) -> str:
    """The one that most of the text is in, judged by passages from all over it."""
    if len(text) > _SAMPLE_CHARS:
        starts = range(0, len(text), len(text) // _SAMPLE_PARTS)
        text = " ".join(text[start : start + _SAMPLE_CHARS // _SAMPLE_PARTS] for start in starts)
    # Its best effort calls a long text in a language that it lacks English.
    _, _, languages = pycld2.detect(
        _REFUSED.sub(" ", text), isPlainText=True, bestEffort=len(text) < _MAX_GUESSED_CHARS
    )
    return _usual_code(languages[0][1])


def parse_languages(tags: list[str]) -> list[str]:
    """As `identify_language` names them. A language that it cannot find would remove every document."""
    by_name = {
        name.lower(): _usual_code(code)
        for name, code in pycld2.LANGUAGES
        if name in pycld2.DETECTED_LANGUAGES
    }
    codes = [by_name.get(tag.strip().lower()) or _usual_code(tag) for tag in tags]
    for tag, code in zip(tags, codes, strict=True):
        if code not in by_name.values():
            hint = did_you_mean(tag.lower()[:40], by_name)
            raise UserError(
                f"--languages has {tag[:40]!r}, which kilnlm cannot identify.{hint} Give ISO 639-1 codes or English "
                "names, such as de,en or german."
            )
    return sorted(set(codes))
