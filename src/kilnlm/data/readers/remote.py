"""Requests to the Hub that outlast dropped connections and rate limits, and a file read by ranges."""

import io
import time
from collections.abc import Callable, Iterator
from typing import IO, Any, TypeVar

from kilnlm.runtime import console
from kilnlm.runtime.errors import KilnError, UserError, first_line

T = TypeVar("T")

_RETRIES_AT_START = 2
WAITS = (0.5, 1.0, 2.0, 4.0, 8.0, 15.0, 30.0, 60.0, 60.0, 60.0, 60.0)  # a run is worth five minutes' patience
TIMEOUT = 30.0
_LONGEST_WAIT = 300.0
_FIRST_BLOCK, _BLOCK = 1 << 19, 1 << 23
# By name, as the client has been built on requests, httpx and httpx2 in turn.
_NETWORK_ERRORS = {"TransportError", "ConnectionError", "TimeoutError", "Timeout", "ChunkedEncodingError"}
_TIMEOUTS = ("TimeoutException", "Timeout")
ASK_FOR_ACCESS = "Accept the data set's terms on its Hub page, and set HF_TOKEN to a token of that account."


def causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__ or error.__context__


def is_a(error: BaseException, *names: str) -> bool:
    return any(kind.__name__ in names for cause in causes(error) for kind in type(cause).__mro__)


def _response(error: BaseException) -> Any:
    responses = (getattr(cause, "response", None) for cause in causes(error))
    return next((response for response in responses if response is not None), None)


def status_of(error: BaseException) -> int | None:
    return getattr(_response(error), "status_code", None)


def is_transient(error: BaseException) -> bool:
    return is_a(error, *_NETWORK_ERRORS) or status_of(error) in (408, 429, 500, 502, 503, 504)


def describe(error: BaseException) -> str:
    status = status_of(error)
    if status == 429:
        return "too many requests, HTTP 429"
    return f"HTTP {status}" if status and not is_a(error, *_NETWORK_ERRORS) else first_line(error)


def retrying(request: Callable[[], T], name: str, *, at_start: bool = False) -> T:
    """At the start, a Hub that fails is soon given up; one that asks for patience gets it."""
    for attempt, wait in enumerate(WAITS):
        try:
            return request()
        except Exception as error:
            hasty = at_start and status_of(error) != 429
            if hasty and (attempt >= _RETRIES_AT_START or is_a(error, *_TIMEOUTS)):
                raise
            if not is_transient(error) or is_a(error, "OfflineModeIsEnabled"):
                raise
            asked = getattr(_response(error), "headers", {}).get("Retry-After", "")
            wait = max(wait, min(float(asked), _LONGEST_WAIT)) if asked.isdecimal() else wait
            if not hasty:
                console.say(f"The Hub failed on {name} ({describe(error)}). Trying again in {wait:g} s.")
            time.sleep(wait)
    return request()


class _Ranges(io.RawIOBase):
    def __init__(self, url: str, name: str, size: int) -> None:
        self._url, self._name, self._size = url, name, size
        self._at, self._start, self._block = 0, 0, b""

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._at = offset + (0, self._at, self._size)[whence]
        return self._at

    def readinto(self, buffer: Any) -> int:
        if self._at >= self._size:
            return 0
        if not 0 <= self._at - self._start < len(self._block):
            # Blocks grow while reading runs on, so that a short run or a jump fetches little.
            onward = self._at == self._start + len(self._block)
            length = max(min(2 * len(self._block) * onward, _BLOCK), _FIRST_BLOCK)
            self._start, self._block = self._at, self._fetch(self._at, min(self._at + length, self._size))
        data = memoryview(self._block)[self._at - self._start :][: len(buffer)]
        buffer[: len(data)] = data
        self._at += len(data)
        return len(data)

    def _fetch(self, start: int, stop: int) -> bytes:
        from huggingface_hub.utils import build_hf_headers, get_session, hf_raise_for_status  # type: ignore[attr-defined]

        def request() -> bytes:
            headers = {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
            response = get_session().get(self._url, headers=build_hf_headers() | headers, timeout=TIMEOUT)
            hf_raise_for_status(response)
            data = response.content if response.status_code == 206 else response.content[start:stop]
            if len(data) != stop - start:
                raise ConnectionError("the answer was cut short")
            return data

        try:
            return retrying(request, self._name)
        except Exception as error:
            if status_of(error) in (401, 403):
                raise UserError(
                    f"The Hub refuses {self._name} ({describe(error)}). {ASK_FOR_ACCESS}"
                ) from None
            raise KilnError(
                f"Cannot read {self._name} from the Hub ({describe(error)}). Run the same command again to "
                "go on, or supply other data with --data."
            ) from None


def open_remote(url: str, name: str, size: int) -> IO[bytes]:
    return io.BufferedReader(_Ranges(url, name, size))
