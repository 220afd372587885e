"""The pages of WARC and WET files, by FastWARC, and of a page that a browser saved as one MHTML file."""

import email
import email.policy
from collections.abc import Iterator
from typing import IO, Any

from kilnlm.curation.extraction.items import CannotExtract, Format, Item, in_parts, removed
from kilnlm.curation.reasons import Reason
from kilnlm.runtime.errors import first_line

_FORMATS: dict[str, Format] = {
    "text/html": "html",
    "application/xhtml+xml": "html",
    "application/pdf": "pdf",
    "text/plain": "text",
}
_OK = 200
_TOO_LARGE = "it is larger than clean.max_document_bytes"


def read_warc(name: str, stream: IO[bytes], max_bytes: int) -> Iterator[Item]:
    """Requests and metadata are no documents, and are not counted."""
    from fastwarc.warc import ArchiveIterator, WarcRecordType

    wanted = WarcRecordType.response | WarcRecordType.resource | WarcRecordType.conversion
    for record in ArchiveIterator(stream, record_types=wanted, parse_http=False):
        source = f"{name}, {(record.headers.get('WARC-Target-URI') or record.record_id or '').strip('<>')}"
        length = record.content_length
        if length > max_bytes:
            yield removed(source, Reason.OVER_LIMIT, _TOO_LARGE)
            continue
        record.freeze()  # read whole, so that a damaged payload does not cost the records after it
        if record.content_length < length:
            raise CannotExtract(Reason.DAMAGED, "it breaks off")
        try:
            yield from _read_record(source, record, max_bytes)
        except (OSError, ValueError) as error:
            yield removed(source, Reason.DAMAGED, first_line(error))


def _read_record(source: str, record: Any, max_bytes: int) -> Iterator[Item]:
    from resiliparse.parse.encoding import bytes_to_str

    media_type, charset, status = record.headers.get("Content-Type", ""), None, _OK
    if record.is_http:
        record.parse_http(auto_decode="all")
        media_type = record.http_content_type or "text/html"
        charset, status = record.http_charset, record.http_headers.status_code
    media_type = media_type.partition(";")[0].strip().lower()
    if status != _OK or media_type not in _FORMATS:
        yield removed(source, Reason.NO_DOCUMENT, media_type if status == _OK else f"HTTP status {status}")
        return
    content = record.reader.read(max_bytes + 1)
    if len(content) > max_bytes:
        yield removed(source, Reason.OVER_LIMIT, _TOO_LARGE)
    elif _FORMATS[media_type] == "text":
        text = bytes_to_str(content, charset or "utf-8", "replace").replace("\r\n", "\n")
        yield from (Item(part, "text", text) for part, text in in_parts(source, [text]))
    else:
        yield Item(source, _FORMATS[media_type], content, charset)


def read_mhtml(name: str, content: bytes) -> Item:
    """The page, without its frames and images."""
    for part in email.message_from_bytes(content, policy=email.policy.default).walk():
        page = part.get_payload(decode=True)
        if part.get_content_type() == "text/html" and isinstance(page, bytes):
            return Item(name, "html", page, part.get_content_charset())
    return removed(name, Reason.EMPTY, "it holds no page")
