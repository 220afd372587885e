"""A run reads a Hub data set at the commit that it first saw, and needs the Hub only for what is not cached."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass


@dataclass(frozen=True)
class HubListing:
    """Stored in `run.json`."""

    commit: str
    sizes: dict[str, int]
    """Of each file in bytes, by its path in the repository, in the order of reading."""
    is_text: bool
    """False for token ids."""
    has_conversations: bool = False


Listings = dict[str, HubListing]

_pins: ContextVar[tuple[Listings, Listings] | None] = ContextVar("hub_pins", default=None)


@contextmanager
def hub_pins(stored: Listings) -> Iterator[Listings]:
    """Within the block, `stored` answers for the Hub. Yields the listings that are used, for the run to store."""
    used: Listings = {}
    token = _pins.set((stored, used))
    try:
        yield used
    finally:
        _pins.reset(token)


def find_pin(key: str) -> HubListing | None:
    stored, used = _pins.get() or ({}, {})
    if key in stored:
        used[key] = stored[key]
    return used.get(key)


def add_pin(key: str, make_listing: Callable[[], HubListing]) -> None:
    """Outside `hub_pins` nothing is made, which spares a download."""
    if pins := _pins.get():
        _, used = pins
        used[key] = make_listing()
