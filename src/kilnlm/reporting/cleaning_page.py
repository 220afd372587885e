"""The report of `kilnlm clean`, from its summary alone."""

from typing import Any

from kilnlm.reporting.template import load_template
from kilnlm.runtime import console


def render_cleaning_page(summary: dict[str, Any]) -> str:
    return load_template("cleaning.html.jinja").render(summary, format_bytes=console.format_bytes)
