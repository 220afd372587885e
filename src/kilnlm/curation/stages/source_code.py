"""Telling source code from prose, as the rules for prose would remove it."""

import re

_SUFFIX = re.compile(
    r"(?i)\.(py[ix]?|[ch](pp|xx|h)?|cc|cu|cs|java|kt|scala|go|rs|swift|[cm]?jsx?|tsx?|rb|php|p[lm]|lua|r|jl|hs|ml"
    r"|exs?|erl|clj|el|lisp|scm|dart|zig|nim|f90|asm|(ba|z)?sh|ps1|bat|sql|s?css|cmake|toml|ya?ml|proto|tcl)"
    r"(\.(gz|zst|bz2|xz))?\Z|(^|[/\\])(Makefile|Dockerfile)\Z"
)
_STATEMENT = re.compile(
    r"""(?x)\s*(
        (\#\s*(include|define|if|endif|pragma)|\#!|//|/\*|>>>\s|\$\s)
      | (import\s[\w.{*"]+(\s+as\s\w+)?;?|from\s[\w.]+\simport\s.*|(return|raise|else:|try:|except)\b.*)$
      | (async\s)?(def|class|func|fn|function|if|elif|for|while|with)\s.*[:{(]$
      | [\w.\[\]*"', ]+\s[-+*/|&:]?=\s\S
      | [\w.:]+\(.*[),(];?$
      | .*([{}]|[)\]]\s*;|[=_].*;)$
    )"""
)
_COMMENT = re.compile(r"\s*(#|\*|--|;)")
_SAMPLE_CHARS = 30_000
_MAX_STATEMENT_CHARS = 200
_MIN_STATEMENT_FRACTION = 0.3  # of the lines that are no comments
_MIN_STATEMENTS = 2
_MAX_CHARS_PER_SYMBOL = 400
_MAX_CHARS_PER_MINIFIED_SYMBOL = 16


def has_code_suffix(name: str) -> bool:
    return _SUFFIX.search(name) is not None


def is_statement(line: str) -> bool:
    return len(line) <= _MAX_STATEMENT_CHARS and _STATEMENT.match(line.rstrip()) is not None


def looks_like_code(text: str) -> bool:
    """For a text without a file name."""
    sample = text[:_SAMPLE_CHARS]
    if sum(map(sample.count, "=({#")) * _MAX_CHARS_PER_SYMBOL < len(sample):
        return False  # most prose, at little cost
    if (
        sum(map(sample.count, "{};=")) * _MAX_CHARS_PER_MINIFIED_SYMBOL > len(sample) > _MAX_STATEMENT_CHARS
        and min(map(sample.count, "{;")) * _MAX_STATEMENT_CHARS > len(sample)  # not LaTeX
    ):
        return True
    lines = [line for line in sample.splitlines() if line.strip()]
    statements = [line for line in lines if is_statement(line)]
    comments = sum(_COMMENT.match(line) is not None for line in lines)
    # By characters too, as a manual has its prose in a few long lines.
    is_most_text = sum(map(len, statements)) > sum(
        len(line) for line in lines if len(line) > _MAX_STATEMENT_CHARS
    )
    return is_most_text and len(statements) >= max(
        _MIN_STATEMENTS, _MIN_STATEMENT_FRACTION * (len(lines) - comments)
    )
