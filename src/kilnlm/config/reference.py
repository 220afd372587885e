"""The config reference (`kilnlm keys` and docs/config.md), generated from the keys' own descriptions."""

import json
import textwrap
from collections.abc import Container, Sequence
from typing import NamedTuple

from pydantic.fields import FieldInfo

from kilnlm.config.cleaning import CleanConfig
from kilnlm.config.data import ReadOptions, Source
from kilnlm.config.flag_names import ADVICE, RENAMED
from kilnlm.config.keys import MAX_DEPTH, quoted
from kilnlm.config.limits import LIMITS
from kilnlm.config.model import SHAPES
from kilnlm.config.schema import Config, kind_of, section_classes
from kilnlm.config.shapes import RopeScaling
from kilnlm.config.values import Section
from kilnlm.config.yaml_files import MAX_BYTES, MAX_VALUES
from kilnlm.runtime.errors import UserError

_SEARCH_WIDTH = 96
_INTRODUCTION = """# Config reference

<!-- Written by `make docs` from the config's own descriptions. -->

Each key can be set in a YAML file, or as an option: `--train.seq-len 512`, with `-` and `_` alike. Options override the
file. An option with no value means `true`, and `null` unsets a key that has no default. Numbers may be typed as `3e-4`,
`1e6`, `4k` (4,000), `20B`, `152_587` or `1%`, and durations as `90s`, `10m` or `1h30m`. A bare number as an interval is
steps. Paths are relative to the working folder, and a string under `--data` or `--val` is always a path.

| Input | Result |
|---|---|
| `1.000` as a count; `10M` as a time; `128,256` for your own model's key | refused, as each has two readings |
| A key set twice in a file | refused |
| A repeated option | `--data`, `--val` and other lists add up. Otherwise the last counts, and kilnlm says so |
| A repeated option of a source, such as `--data.split`, after another source | refused; set it on each source |
| A key that another key leaves without effect, such as `optim.momentum` under `adamw` | a notice |
| A file with a built-in recipe's name | the file is read, and kilnlm says so |
| Local data or a local tokenizer with a built-in name (`copy-paste`, `bytes`) | refused; write `./bytes` |

These limits are checked before any work:

| What | At most |
|---|---|
{limits}

A key with no default is derived or unused. Derived values are stored in the run's `config.yaml`; `kilnlm plan`,
`--verbose` and the report give their reasons. A key's kind says what a resume does with it:

| Kind | On a resume |
|---|---|
| identity | a change is refused |
| content | the path may change, but not what it holds |
| hardware | may change, and is chosen again when the hardware differs |
| free | may change |
"""


class _Table(NamedTuple):
    title: str
    fields: dict[str, FieldInfo]
    """By dotted key."""


def reference() -> str:
    return "\n".join([_INTRODUCTION.format(limits=_format_limits()), *map(_format_table, _tables())])


def search(words: Sequence[str]) -> str:
    """The keys that have all the words: first in their name or another program's, then in their description."""
    wanted = _searchable(" ".join(words)).split()
    fields = {key: field for table in reversed(_tables()) for key, field in table.fields.items()}
    flags = {key: [f"--{flag}" for flag in RENAMED if RENAMED[flag] == key] for key in fields}
    names = {key: _searchable(" ".join([key, *flags[key]])) for key in fields}
    in_name = [key for key in sorted(fields) if all(word in names[key] for word in wanted)]
    in_text = [
        key
        for key in sorted(fields)
        if key not in in_name
        and all(word in names[key] + _searchable(_meaning(fields[key])) for word in wanted)
    ]
    advice = ADVICE.get("_".join(words).strip("-").replace("-", "_"))
    if not (in_name or in_text or advice):
        raise UserError(
            f"No key has {quoted(' '.join(words))}. Try one word, or see them all with `kilnlm keys`."
        )
    entries = [advice] if advice else []
    for key in in_name + in_text:
        default = _format_default(fields[key]).strip("`")
        heading = ", or ".join([f"--{key}", *flags[key]])
        if default:
            heading += f" (default: {default})"
        if archs := _architectures_with(key):
            heading += f", for model.arch {' or '.join(archs)}"
        entries.append(
            f"{heading}\n{textwrap.indent(textwrap.fill(_meaning(fields[key]), _SEARCH_WIDTH), '    ')}"
        )
    return "\n".join(entries) + "\n"


def _architectures_with(key: str) -> list[str]:
    """Empty for a key that the default architecture has, or that is no part of a shape."""
    name = key.removeprefix("model.")
    archs = [arch for arch, shape in SHAPES.items() if name != key and name in shape.model_fields]
    return [] if "llama" in archs else archs


def _searchable(text: str) -> str:
    """`warm-up`, `warm_up` and `warmup` are one word."""
    return text.lower().replace("-", "").replace("_", "")


def _tables() -> list[_Table]:
    sections = section_classes()
    tables = [_table("Top level", "", Config, skip=sections)]
    for name, cls in sections.items():
        tables.append(_table(name, f"{name}.", cls))
        if name == "data":
            title = "data: one source, which also takes the keys from `format` to `revision`"
            tables.append(_table(title, "data.train.N.", Source, skip=ReadOptions.model_fields))
        if name == "model":
            tables += _architecture_tables()
    return [*tables, _table("clean: for `kilnlm clean` alone", "clean.", CleanConfig)]


def _format_limits() -> str:
    rows = [
        f"| A file | {MAX_BYTES:,} bytes, {MAX_VALUES:,} values and {MAX_DEPTH} levels, with aliases expanded |"
    ]
    rows += [f"| {limit.what} | {limit.most:,} |" for limit in LIMITS]
    return "\n".join(rows)


def _architecture_tables() -> list[_Table]:
    tables = []
    for shape in dict.fromkeys(SHAPES.values()):  # architectures that share a shape share a table
        names = " and ".join(arch for arch in SHAPES if SHAPES[arch] is shape)
        tables.append(_table(f"model: {names}", "model.", shape))
    return [*tables, _table("model.rope_scaling", "model.rope_scaling.", RopeScaling)]


def _table(title: str, prefix: str, cls: type[Section], skip: Container[str] = ()) -> _Table:
    cls.model_rebuild()  # sections are built on first use
    return _Table(
        title, {prefix + name: field for name, field in cls.model_fields.items() if name not in skip}
    )


def _format_table(table: _Table) -> str:
    lines = [f"## {table.title}", "", "| Key | Default | Kind | Meaning |", "|---|---|---|---|"]
    for key, field in table.fields.items():
        meaning = _meaning(field).replace("|", "\\|")
        lines.append(f"| `{key}` | {_format_default(field)} | {kind_of(key)} | {meaning} |")
    return "\n".join(lines) + "\n"


def _format_default(field: FieldInfo) -> str:
    if field.is_required():
        return "required"
    if field.default in (None, []):
        return ""
    text = field.default if isinstance(field.default, str) else json.dumps(field.default)
    return f"`{text}`"


def _meaning(field: FieldInfo) -> str:
    return " ".join((field.description or "").split())
