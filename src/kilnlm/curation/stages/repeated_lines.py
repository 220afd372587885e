"""Boilerplate: lines that many documents share, such as menus, footers and licence headers.

Good text repeats lines too: `else:`, a speaker's name, the heading "Examples". So repeated lines are cut only where
they open or close a document or form a long run, and never out of code or a dialogue.
"""

import re
from collections.abc import Iterator
from itertools import groupby

import numpy as np
from xxhash import xxh3_64_intdigest

from kilnlm.curation.stages.source_code import is_statement
from kilnlm.curation.stages.words import Hashes, is_among

_MIN_RUN_BYTES = 80
_MIN_EDGE_RUN_BYTES = 20
_EDGE_LINES = 3  # a title may stand above the menu, or a date below the footer
_WORD_CHARACTER = re.compile(r"[^\W_]")
_CODE_BLOCK_INDENT = ("    ", "\t")
_TURN = re.compile(
    r"(?i)\W*(q|a|question|answer|solution|label|instruction|input|output|response|system|user|human|assistant)\W{0,3}:"
)
_FENCE = "```"
_LEADING_COMMENT = re.compile(
    r"""(?x)(?P<directives>((\#!|<\?php|\#.*coding[:=]).*\n)*)
    (?P<comment>(\s*+(
        /\*(?s:.*?)\*/[ \t]*\n
      | (\#(?!\s*(include|define|if|pragma|import|undef)\b|[a-z\[])|//(?!go:)|--|;;).*\n
    ))*+)"""
)


def _hash_lines(lines: list[str]) -> Hashes:
    return np.fromiter((xxh3_64_intdigest(line.strip().encode()) for line in lines), np.uint64, len(lines))


def _split_header(code: str) -> tuple[str, str, str]:
    """What must stay first, the comment after that, and the program."""
    match = _LEADING_COMMENT.match(code)
    assert match  # all of the pattern is optional
    return match["directives"], match["comment"], code[match.end() :]


def _has_word(line: str) -> bool:
    return _WORD_CHARACTER.search(line) is not None


def line_hashes(text: str, is_code: bool) -> Hashes:
    """The distinct lines that count towards being repeated."""
    lines = (_split_header(text)[1] if is_code else text).split("\n")
    return np.unique(_hash_lines(list(filter(_has_word, lines))))


def cut_repeated_lines(text: str, is_code: bool, repeated: Hashes) -> tuple[str, str]:
    """What stays, and what is cut."""
    if is_code:
        return _cut_header(text, repeated)
    lines = text.split("\n")
    is_repeated = is_among(_hash_lines(lines), repeated)
    if not is_repeated.any():
        return text, ""
    cut: set[int] = set()
    for run in _boilerplate_runs(lines, is_repeated.tolist()):
        stop = run.stop
        if run.start == 0 or not lines[run.start - 1].strip():  # so that one blank line is left, and not two
            while stop < len(lines) and not lines[stop].strip():
                stop += 1
        cut.update(range(run.start, stop))
    if not cut:
        return text, ""
    kept = "\n".join(line for number, line in enumerate(lines) if number not in cut)
    return kept.strip("\n"), "\n".join(lines[number] for number in sorted(cut)).strip("\n")


def _cut_header(code: str, repeated: Hashes) -> tuple[str, str]:
    """Whole or not at all, as half a comment is a syntax error. Its copyright line differs from file to file."""
    directives, comment, program = _split_header(code)
    paragraphs = (
        re.split(r"(?<=\n)(?=\n)", comment) if "/*" not in comment else re.split(r"(?<=\*/\n)", comment)
    )
    kept: list[str] = []
    cut: list[str] = []
    for paragraph in paragraphs:
        lines = list(filter(_has_word, paragraph.split("\n")))
        sizes = np.array([len(line) for line in lines])
        shared = sizes[is_among(_hash_lines(lines), repeated)].sum()
        is_boilerplate = shared >= _MIN_EDGE_RUN_BYTES and 2 * shared > sizes.sum()
        (cut if is_boilerplate else kept).append(paragraph)
    if not cut:
        return code, ""
    return directives + ("".join(kept) + program).lstrip("\n"), "".join(cut).strip("\n")


def _boilerplate_runs(lines: list[str], is_repeated: list[bool]) -> Iterator[range]:
    """Blank lines and rules neither start nor end a run."""
    marks = []
    in_fence = False
    for number, line in enumerate(lines):
        is_fence = line.lstrip().startswith(_FENCE)
        in_fence ^= is_fence
        if is_fence or _has_word(line):
            is_code = in_fence or is_fence or line.startswith(_CODE_BLOCK_INDENT)
            may_go = is_repeated[number] and not (is_code or is_statement(line) or _TURN.match(line))
            marks.append((number, may_go))
    passed = 0
    for is_run, group in groupby(marks, key=lambda mark: mark[1]):
        numbers = [number for number, _ in group]
        is_at_edge = min(passed, len(marks) - passed - len(numbers)) < _EDGE_LINES
        passed += len(numbers)
        size = sum(len(lines[number].strip().encode()) for number in numbers) if is_run else 0
        if size >= (_MIN_EDGE_RUN_BYTES if is_at_edge else _MIN_RUN_BYTES):
            yield range(numbers[0], numbers[-1] + 1)
