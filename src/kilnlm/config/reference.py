"""The config reference (`kilnlm keys` and docs/config.md), generated from the keys' own descriptions."""

import json
from collections.abc import Container

from pydantic.fields import FieldInfo

from kilnlm.config.cleaning import CleanConfig
from kilnlm.config.data import ReadOptions, Source
from kilnlm.config.keys import MAX_DEPTH
from kilnlm.config.limits import LIMITS
from kilnlm.config.model import SHAPES
from kilnlm.config.schema import Config, kind_of, section_classes
from kilnlm.config.shapes import RopeScaling
from kilnlm.config.values import Section
from kilnlm.config.yaml_files import MAX_BYTES, MAX_VALUES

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

A key with no default is derived or unused. Derived values are printed with their reasons and stored in the run's
`config.yaml`. A key's kind says what a resume does with it:

| Kind | On a resume |
|---|---|
| identity | a change is refused |
| content | the path may change, but not what it holds |
| hardware | may change, and is chosen again when the hardware differs |
| free | may change |
"""


def reference() -> str:
    sections = section_classes()
    introduction = _INTRODUCTION.format(limits=_format_limits())
    parts = [introduction, _format_table("Top level", "", Config, skip=sections)]
    for name, cls in sections.items():
        parts.append(_format_table(name, f"{name}.", cls))
        if name == "data":
            title = "data: one source, which also takes the keys from `format` to `revision`"
            parts.append(_format_table(title, "data.train.N.", Source, skip=ReadOptions.model_fields))
        if name == "model":
            parts += _format_architecture_tables()
    parts.append(_format_table("clean: for `kilnlm clean` alone", "clean.", CleanConfig))
    return "\n".join(parts)


def _format_limits() -> str:
    rows = [
        f"| A file | {MAX_BYTES:,} bytes, {MAX_VALUES:,} values and {MAX_DEPTH} levels, with aliases expanded |"
    ]
    rows += [f"| {limit.what} | {limit.most:,} |" for limit in LIMITS]
    return "\n".join(rows)


def _format_architecture_tables() -> list[str]:
    tables = []
    for shape in dict.fromkeys(SHAPES.values()):  # architectures that share a shape share a table
        names = " and ".join(arch for arch in SHAPES if SHAPES[arch] is shape)
        tables.append(_format_table(f"model: {names}", "model.", shape))
    tables.append(_format_table("model.rope_scaling", "model.rope_scaling.", RopeScaling))
    return tables


def _format_table(title: str, prefix: str, cls: type[Section], skip: Container[str] = ()) -> str:
    cls.model_rebuild()  # sections are built on first use
    lines = [f"## {title}", "", "| Key | Default | Kind | Meaning |", "|---|---|---|---|"]
    for name, field in cls.model_fields.items():
        if name not in skip:
            key = prefix + name
            lines.append(
                f"| `{key}` | {_format_default(field)} | {kind_of(key)} | {_format_meaning(field)} |"
            )
    return "\n".join(lines) + "\n"


def _format_default(field: FieldInfo) -> str:
    if field.is_required():
        return "required"
    if field.default in (None, []):
        return ""
    text = field.default if isinstance(field.default, str) else json.dumps(field.default)
    return f"`{text}`"


def _format_meaning(field: FieldInfo) -> str:
    one_line = " ".join((field.description or "").split())
    return one_line.replace("|", "\\|")
