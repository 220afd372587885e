"""The config reference, written from the config's own descriptions."""

import json
from typing import Any

from pydantic.fields import FieldInfo

from kilnlm.config.data import ReadOptions, Source
from kilnlm.config.model import SHAPES, ModelConfig
from kilnlm.config.schema import kind_of, sections
from kilnlm.config.shapes import RopeScaling
from kilnlm.config.values import Section

_INTRODUCTION = """# Config reference

<!-- Written by `make docs` from the config's own descriptions. -->

Each key can stand in a YAML file, or be an option: `--train.seq-len 512`, with `-` and `_` alike. Options beat the
file. An option with no value means `true`, and `null` unsets a key. Numbers may be typed as `3e-4`, `1e6`, `20B`,
`152_587` or `1%`, and durations as `90s`, `10m` or `1h30m`. Paths are relative to the working folder. A file may be
4 MB large and nest 32 deep.

A key with no default is derived or unused. Derived values are printed with their reasons and stored in the run's
`config.yaml`. A key's kind says what a resume does with it:

| Kind | On a resume |
|---|---|
| identity | a change is refused |
| content | the path may change, but not what it holds |
| hardware | may change, and is chosen again when the hardware differs |
| free | may change |
"""


def _default(field: FieldInfo) -> str:
    value: Any = field.default
    if field.is_required():
        return "required"
    return (
        "" if value is None or value == [] else f"`{value if isinstance(value, str) else json.dumps(value)}`"
    )


def _table(title: str, prefix: str, cls: type[Section], skip: Any = ()) -> str:
    cls.model_rebuild()
    rows = [
        f"| `{prefix}{name}` | {_default(field)} | {kind_of(prefix + name)} | "
        + " ".join((field.description or "").split()).replace("|", "\\|")
        + " |"
        for name, field in cls.model_fields.items()
        if name not in skip
    ]
    return "\n".join(
        [f"## {title}", "", "| Key | Default | Kind | Meaning |", "|---|---|---|---|", *rows, ""]
    )


def reference() -> str:
    by_section = sections("")
    parts = [_INTRODUCTION]
    for name, (cls,) in by_section.items():
        parts.append(_table(name or "Top level", f"{name}." if name else "", cls, () if name else by_section))
        if name == "data":
            title = "data: one source, which also takes the keys from `text_field` to `revision`"
            parts.append(_table(title, "data.train.N.", Source, ReadOptions.model_fields))
        if cls is ModelConfig:
            for shape in dict.fromkeys(SHAPES.values()):
                names = " and ".join(arch for arch in SHAPES if SHAPES[arch] is shape)
                parts.append(_table(f"model: {names}", "model.", shape))
            parts.append(_table("model.rope_scaling", "model.rope_scaling.", RopeScaling))
    return "\n".join(parts)
