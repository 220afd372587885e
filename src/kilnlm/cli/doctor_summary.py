"""The text of `kilnlm doctor`: plain, so that it can be pasted into a bug report."""

from typing import Any

_MARKS = {True: "ok", False: "FAILED", None: "n/a"}
_MARK_WIDTH = 8
_NAME_WIDTH = 13


def describe_checkup(result: dict[str, Any]) -> str:
    lines = [", ".join(f"{name} {version}" for name, version in result["versions"].items()), ""]
    for name, detail in result["details"].items():
        if name in result["fixes"]:
            detail += f"\nFix: {result['fixes'][name]}"
        mark = _MARKS[result["checks"].get(name)]
        detail = detail.replace("\n", "\n" + " " * (_MARK_WIDTH + _NAME_WIDTH))
        lines.append(f"{mark:<{_MARK_WIDTH}}{name:<{_NAME_WIDTH}}{detail}")
    return "\n".join(lines)
