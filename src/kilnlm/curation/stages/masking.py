"""Replacing e-mail addresses, IP addresses and keys by placeholders."""

import ipaddress
import re
from collections import Counter
from collections.abc import Iterable
from functools import partial

_PLACEHOLDERS = {"key": "<KEY>", "email": "<EMAIL>", "ip": "<IP_ADDRESS>"}
# What a pattern matches before its group `secret` stays. ASCII only, as Chinese sets no space before an address.
_PATTERNS = {
    "key": (
        r"(?P<secret>-----BEGIN [A-Z ]{0,20}PRIVATE KEY( BLOCK)?-----(?s:.){0,10000}?-----END [A-Z ]{0,40}-----)",
        r"\b(?P<secret>(AKIA|ASIA)[0-9A-Z]{16}\b|github_pat_\w{20,}|(gh[opsur]|hf|npm|[rs]k_(live|test))_[A-Za-z\d]{20,}"
        r"|(sk|glpat|xox[abprs]|pypi)-(?=[\w-]{0,200}[\dA-Z])[\w-]{20,}|AIza[\w-]{35}"
        r"|eyJ[\w-]{10,2000}\.eyJ[\w-]{10,}\.[\w-]{10,})",
        # Any long value with a digit that is assigned to a telling name.
        r"""(?i)((api|access|secret|private)[_-]?key|secret|token|password)["']?\s{0,3}[:=]\s{0,3}["']?"""
        r"(?P<secret>(?=[a-z_/+-]{0,200}\d)[\w/+-]{16,}+=*+)(?![(.]\w)",
        r"\bBearer (?P<secret>(?=[A-Za-z_./+-]{0,200}\d)[\w./+-]{20,}=*)",
    ),
    # Not an image for a sharper screen, nor an SSH remote.
    "email": (
        r"(?<![\w\xc0-\u024f.%+-])(?!git@)(?P<secret>[\w\xc0-\u024f.%+-]{1,64}+@(?!\dx\.)"
        r"([A-Za-z\d\xc0-\u024f-]{1,63}+\.){1,8}[A-Za-z]{2,24})\b",
    ),
    "ip": (
        r"(?<![\w.])(?<![Vv]ersion )(?<![Ss]ection )(?P<secret>(\d{1,3}\.){3}\d{1,3})(?!\w|\.\d)",
        r"(?<![\w:])(?P<secret>[\dA-Fa-f]{4}(:[\dA-Fa-f]{0,4}){2,7})(?![\w:])",
    ),
}
_COMPILED = {kind: [re.compile(text, re.ASCII) for text in texts] for kind, texts in _PATTERNS.items()}


def _is_address_of_someone(text: str) -> bool:
    """Not a time of day, the loopback address or a netmask."""
    try:
        address = ipaddress.ip_address(text)
    except ValueError:
        return False
    return not (address.is_loopback or address.is_unspecified or address.is_reserved)


def mask(text: str, kinds: Iterable[str], counts: Counter[str]) -> str:
    """Adds what it replaces to `counts`."""

    def replace(kind: str, match: re.Match[str]) -> str:
        if kind == "ip" and not _is_address_of_someone(match["secret"]):
            return match[0]
        counts[kind] += 1
        return match[0].removesuffix(match["secret"]) + _PLACEHOLDERS[kind]

    for kind, patterns in _COMPILED.items():
        if kind in kinds:
            for pattern in patterns:
                text = pattern.sub(partial(replace, kind), text)
    return text
