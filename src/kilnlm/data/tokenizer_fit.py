"""How well a tokenizer suits a text: its bytes per token in each script, and where it cuts."""

import unicodedata
from collections import Counter
from functools import cache
from itertools import groupby

from kilnlm.data.text_sample import Passage
from kilnlm.tokenizers import Tokenizer

_MEASURED_CHARS = 200_000
_MIN_SCRIPT_FRACTION = 0.01
_SHOWN_TOKENS = 60
_MAX_TOKENS_PER_CHARACTER = 4
_SCRIPT_NAMES = {"CJK": "Han", "IDEOGRAPHIC": "Han", "KATAKANA-HIRAGANA": "Katakana"}


@cache
def _script(character: str) -> str | None:
    """A letter's Unicode name starts with its script. Digits, spaces and punctuation have none."""
    letter = unicodedata.normalize("NFKC", character)[0]
    if not letter.isalpha():
        return None
    word = unicodedata.name(letter, "OTHER").split()[0]
    return _SCRIPT_NAMES.get(word, word.capitalize())


def _main_script(text: str) -> str | None:
    scripts = Counter[str | None]()
    for character, count in Counter(text).items():
        scripts[_script(character)] += count * len(character.encode())
    del scripts[None]
    return max(scripts, key=scripts.__getitem__, default=None)


def bytes_per_token_by_script(passages: list[Passage], tokenizer: Tokenizer) -> dict[str, dict[str, float]]:
    """Each line counts for the script that most of it is in. Rare scripts are left out."""
    stride = 1 + sum(len(passage.text) for passage in passages) // _MEASURED_CHARS
    sizes, tokens = Counter[str](), Counter[str]()
    for passage in passages[::stride]:
        for script, lines in groupby(passage.text.splitlines(keepends=True), key=_main_script):
            if script:
                text = "".join(lines)
                sizes[script] += len(text.encode())
                tokens[script] += len(tokenizer.encode(text))
    return {
        script: {"fraction": size / sizes.total(), "bytes_per_token": size / max(1, tokens[script])}
        for script, size in sizes.most_common()
        if size >= _MIN_SCRIPT_FRACTION * sizes.total()
    }


def token_pieces(passage: Passage, tokenizer: Tokenizer) -> list[tuple[str, int]]:
    """The start of a passage in pieces, each with its number of tokens: several where they split a character."""
    step = tokenizer.ids_per_symbol
    token_ids = passage.token_ids[: _SHOWN_TOKENS * step]
    while tokenizer.decode(token_ids).startswith("\ufffd"):  # the passage begins within a character
        token_ids = token_ids[step:]
    pieces, shown, count = [], "", 0
    for end in range(step, len(token_ids) + 1, step):
        text = tokenizer.decode(token_ids[:end])  # a token alone may decode otherwise, as without its space
        count += step
        if text.endswith("\ufffd") and count < _MAX_TOKENS_PER_CHARACTER * step:
            continue
        if len(text) > len(shown):
            pieces.append((text[len(shown) :], count))
        shown, count = text, 0
    return pieces
