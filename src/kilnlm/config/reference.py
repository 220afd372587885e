"""The config reference (`kilnlm keys` and docs/config.md), generated from the keys' own descriptions."""

import json
from collections.abc import Container

from pydantic.fields import FieldInfo

from kilnlm.config.data import ReadOptions, Source
from kilnlm.config.model import SHAPES
from kilnlm.config.schema import Config, kind_of, section_classes
from kilnlm.config.shapes import RopeScaling
from kilnlm.config.values import Section

_INTRODUCTION = """# Config reference

<!-- Written by `make docs` from the config's own descriptions. -->

Each key can be set in a YAML file, or as an option: `--train.seq-len 512`, with `-` and `_` alike. Options override the
file. An option with no value means `true`, and `null` unsets a key. Numbers may be typed as `3e-4`, `1e6`, `20B`,
`152_587` or `1%`, and durations as `90s`, `10m` or `1h30m`. Paths are relative to the working folder. A file may hold
4 MB and nest 32 levels deep.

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
    parts = [_INTRODUCTION, _format_table("Top level", "", Config, skip=sections)]
    for name, cls in sections.items():
        parts.append(_format_table(name, f"{name}.", cls))
        if name == "data":
            title = "data: one source, which also takes the keys from `format` to `revision`"
            parts.append(_format_table(title, "data.train.N.", Source, skip=ReadOptions.model_fields))
        if name == "model":
            parts += _format_architecture_tables()
    return "\n".join(parts)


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
