"""Loading the templates of the pages, with the filter that they use."""

import json
from functools import cache
from typing import TYPE_CHECKING

from kilnlm.runtime import console

if TYPE_CHECKING:
    from jinja2 import Template

_MAX_TEXT_LENGTH = 2000


@cache
def load_template(name: str = "report.html.jinja") -> "Template":
    import jinja2  # not at the top, as training imports this module long before it writes a report

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("kilnlm.reporting", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters["text"] = _format_text
    return environment.get_template(name)


def _format_text(value: object) -> str:
    """Any value of a run's files: shortened, and with control characters spelt out. Jinja escapes the result."""
    if value is None:
        return ""
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    if len(text) > _MAX_TEXT_LENGTH:
        text = text[:_MAX_TEXT_LENGTH] + "..."
    return console.printable(text)
