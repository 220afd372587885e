"""From one file of the pile to its items, through any archives. A file is known by its content before its name."""

import io
import re
from collections.abc import Iterator
from contextlib import nullcontext
from gzip import GzipFile
from itertools import chain
from typing import IO, cast
from zipfile import ZipFile

from kilnlm.config.cleaning import CleanConfig
from kilnlm.config.data import Source
from kilnlm.curation.extraction.archive_members import Member, tar_members, zip_members
from kilnlm.curation.extraction.html_text import is_page
from kilnlm.curation.extraction.items import CannotExtract, Format, Item, in_parts, removed
from kilnlm.curation.extraction.record_fields import read_every_field
from kilnlm.curation.extraction.web_archives import read_mhtml, read_warc
from kilnlm.curation.extraction.zipped_documents import DOCX_BODY, EPUB_INDEX
from kilnlm.curation.reasons import Reason
from kilnlm.curation.stages.source_code import has_code_suffix
from kilnlm.data.readers.file_input import FileInput
from kilnlm.data.readers.formats.text_io import open_decompressed
from kilnlm.data.readers.reading_checks import check_reading
from kilnlm.data.readers.records import LongText, Skipped
from kilnlm.data.store.skip_counts import Occurrences
from kilnlm.runtime.errors import KilnError, UserError, first_line

_HEAD_BYTES = 4096
# A member is opened at its start several times. Within the buffer, that does not rewind the archive.
_MEMBER_BUFFER_BYTES = 1 << 24
_MAX_SETTINGS_BYTES = 100_000
_MAX_SETTING_WORDS = 20
_SIGNATURES = {
    "zip": re.compile(rb"PK(\x03\x04|\x05\x06)"),
    "tar": re.compile(rb"(?s).{257}ustar[\0 ]"),
    "warc": re.compile(rb"\s*WARC/\d+\.\d+\r?\n"),
    "pdf": re.compile(rb"\s*%PDF-"),
    "mhtml": re.compile(rb"(?i)([\w-]+:.*\n(\s.*\n)*){1,12}Content-Type: multipart/related"),
    "office": re.compile(rb"\xd0\xcf\x11\xe0"),
    "rtf": re.compile(rb"\{\\rtf"),
}
_SUFFIX = re.compile(r"(?i)\.(\w+?)(\.(gz|zst|bz2|xz))?\Z")
_HTML_SUFFIXES = ("html", "htm", "xhtml", "shtml")
_MARKDOWN_SUFFIXES = ("md", "markdown", "mdx", "rst")
_SIGNED_SUFFIXES = ("pdf", "docx", "epub", "zip", "tar", "tgz", "warc", "wet")
_UNSUPPORTED_SUFFIXES = (
    "7z",
    "rar",
    "mobi",
    "azw3",
    "djvu",
    "chm",
    "sqlite",
    "sqlite3",
    "zim",
    "ps",
    "ipynb",
    "eml",
)
_ZIPPED_OFFICE_FILES = {"[Content_Types].xml", "content.xml"}
_HIDDEN = re.compile(r"(^|/)(\.[^./]|__MACOSX/)")
_ASSET = re.compile(r"(?i)([_-](files|Dateien|fichiers|archivos)[/\\].*\.(js|css|download)|\.svg)\Z")
_CONVERT = "convert it to text, HTML, PDF or DOCX"


class PileReader:
    def __init__(self, options: Source, config: CleanConfig, *, every_field: bool = False) -> None:
        self._options = options.model_copy(update={"max_bad_fraction": 1})  # each is set aside
        self._every_field = every_field
        self._config = config
        self._bytes_left = 0
        """Of what the archives within the present file may hold."""
        self.warnings = Occurrences()
        self.bytes_read = 0
        """Of the stored files."""

    def read(self, name: str, file: FileInput) -> Iterator[Item]:
        config = self._config
        self._bytes_left = max(config.max_document_bytes, config.max_compression_ratio * file.size)
        streams: list[IO[bytes]] = []

        def open_file() -> IO[bytes]:
            streams.append(file.open())
            return streams[0]

        start = self.bytes_read
        for item in self._read_member(Member(name, file.size, open_file), depth=0):
            if streams and not streams[0].closed:
                self.bytes_read = start + streams[0].tell()
            yield item
        self.bytes_read = start + file.size

    def check(self, name: str, file: FileInput) -> None:
        """Raise where the file has two readings, or holds records in which no text is found."""
        try:
            with file.open() as stream:
                kind = self._kind(name, open_decompressed(stream).read(_HEAD_BYTES))
            if kind != "records" or self._every_field or file.format().kind in ("binary", "text"):
                return
        except Exception:  # reading it tells of the damage
            return
        _check_records(file, self._options)

    def _read_member(self, member: Member, depth: int) -> Iterator[Item]:
        """Whatever goes wrong costs this file alone, from that place on."""
        try:
            with member.open() as stream:
                if depth:
                    buffer_size = min(member.size + 1, _MEMBER_BUFFER_BYTES)
                    stream = io.BufferedReader(cast(io.RawIOBase, stream), buffer_size)
                yield from self._read_stream(member, stream, depth)
        except CannotExtract as error:
            yield removed(member.name, *error.removal)
        except UserError as error:
            yield removed(member.name, Reason.UNREADABLE, str(error))
        except (ImportError, MemoryError, KilnError):  # no fault of the file's
            raise
        except PermissionError as error:
            yield removed(member.name, Reason.UNREADABLE, str(error.strerror))
        except Exception as error:  # each decompressor and archive has errors of its own
            yield removed(member.name, Reason.DAMAGED, first_line(error))

    def _kind(self, name: str, head: bytes) -> str:
        for kind, signature in _SIGNATURES.items():
            if signature.match(head):
                return kind
        if self._options.format or (has_code_suffix(name) and b"<?php" in head):
            return "records"
        is_html = _suffix(name) in _HTML_SUFFIXES or is_page(head.decode("utf-8-sig", "replace"))
        return "html" if is_html else "records"

    def _read_stream(self, member: Member, stored: IO[bytes], depth: int) -> Iterator[Item]:
        name = member.name
        if _ASSET.search(name):
            raise CannotExtract(Reason.NO_DOCUMENT, "an image, a script or a style sheet of a web page")
        stream = open_decompressed(stored)
        kind = self._kind(name, stream.read(_HEAD_BYTES))
        stream.seek(0)
        if kind == "records":
            yield from self._read_records(member, stored)
        elif kind == "zip":
            yield from self._read_zip(name, stream, depth)
        elif kind == "tar":
            yield from self._read_archive(name, tar_members(stream), depth)
        elif kind == "warc":
            # FastWARC reads gzip itself, faster, and up to the last whole record of a download that broke off.
            stored.seek(0)
            yield from read_warc(
                name, stored if isinstance(stream, GzipFile) else stream, self._config.max_document_bytes
            )
        elif kind == "mhtml":
            yield read_mhtml(name, self._read_whole(stream))
        elif kind in ("html", "pdf"):
            yield Item(name, cast(Format, kind), self._read_whole(stream))
        elif kind == "office" and _suffix(name) == "docx":  # Word wraps a protected file in its old format
            raise CannotExtract(Reason.ENCRYPTED, "it needs a password")
        else:
            raise CannotExtract(Reason.UNSUPPORTED, _CONVERT)

    def _read_whole(self, stream: IO[bytes]) -> bytes:
        stream.seek(0)
        content = io.BytesIO()
        while block := stream.read(_MEMBER_BUFFER_BYTES):
            content.write(block)
            self._check_size(content.tell())
        return content.getvalue()

    def _check_size(self, size: int) -> None:
        if size > self._config.max_document_bytes:
            raise CannotExtract(Reason.OVER_LIMIT, "it is larger than clean.max_document_bytes")

    def _read_zip(self, name: str, stream: IO[bytes], depth: int) -> Iterator[Item]:
        with ZipFile(stream) as archive:
            names = set(archive.namelist())
            if names & {DOCX_BODY, EPUB_INDEX}:
                self._check_size(sum(info.file_size for info in archive.infolist()))
                yield Item(name, "docx" if DOCX_BODY in names else "epub", self._read_whole(stream))
            elif names & _ZIPPED_OFFICE_FILES and _suffix(name) != "zip":
                raise CannotExtract(Reason.UNSUPPORTED, _CONVERT)
            else:
                yield from self._read_archive(name, zip_members(archive), depth)

    def _read_archive(self, name: str, members: Iterator[Member], depth: int) -> Iterator[Item]:
        if depth >= self._config.max_archive_depth:
            raise CannotExtract(Reason.OVER_LIMIT, "it lies deeper in archives than clean.max_archive_depth")
        for member in members:
            source = f"{name}/{member.name}"
            if member.size > self._bytes_left:
                detail = f"from {member.name} on, it expands beyond clean.max_compression_ratio"
                raise CannotExtract(Reason.OVER_LIMIT, detail)
            self._bytes_left -= member.size
            if _HIDDEN.search(member.name):
                yield removed(source, Reason.NO_DOCUMENT, "a hidden file")
            else:
                yield from self._read_member(member._replace(name=source), depth + 1)

    def _read_records(self, member: Member, stream: IO[bytes]) -> Iterator[Item]:
        """All that `--data` reads."""

        def rewound() -> IO[bytes]:
            stream.seek(0)
            return cast(IO[bytes], nullcontext(stream))

        name = member.name
        if self._every_field:
            fields = read_every_field(name, member.size, rewound, self._options)
            if first := next(fields, None):
                yield from chain([first], fields)
                return
        file = FileInput(name, member.size, "", rewound, self._options)
        file.is_local = True
        detected = file.format()
        if _suffix(name) in _UNSUPPORTED_SUFFIXES:
            raise CannotExtract(Reason.UNSUPPORTED, _CONVERT)
        if detected.kind == "binary" and _suffix(name) in _SIGNED_SUFFIXES:
            raise CannotExtract(Reason.DAMAGED, f"it does not begin as a {_suffix(name)} file does")
        if detected.kind == "binary":
            raise CannotExtract(Reason.NO_DOCUMENT, "a binary file")
        if _is_settings(file):
            raise CannotExtract(Reason.NO_DOCUMENT, "JSON with no text field")
        _check_records(file, self._options)
        is_plain = detected.kind == "text"
        if is_plain:
            file.treat_as_text_in_folder()
        try:
            yield from self._read_items(file, is_plain)
        except UserError as error:
            location = file.location
            lost = f"All after {location.unit} {location.number:,} is lost. " if location.number else ""
            raise UserError(f"{lost}{error}") from None

    def _read_items(self, file: FileInput, is_plain: bool) -> Iterator[Item]:
        name = file.name
        kind: Format = "code" if is_plain and has_code_suffix(name) else "text"
        if is_plain and _suffix(name) in _MARKDOWN_SUFFIXES:
            kind = "markdown"
        for record in file.records():
            source = name if is_plain and file.location.number <= 1 else str(file.location)
            if isinstance(record, Skipped):
                yield _skipped(source, record)
            elif isinstance(record, str | LongText):
                pieces = record.pieces if isinstance(record, LongText) else [record]
                yield from (Item(part, kind, text) for part, text in in_parts(source, pieces))
            for warning in file.take_warnings():
                self.warnings.add(warning.message, [warning.where])


def _suffix(name: str) -> str:
    match = _SUFFIX.search(name)
    return match[1].lower() if match else ""


def _is_settings(file: FileInput) -> bool:
    detected = file.format()
    lacks_text = detected.single_value and bool(detected.problem) and not detected.is_broken
    if not lacks_text or file.size > _MAX_SETTINGS_BYTES:
        return False
    with file.open() as stream:
        strings = open_decompressed(stream).read(_MAX_SETTINGS_BYTES).split(b'"')
    return all(len(string.split()) <= _MAX_SETTING_WORDS for string in strings)


def _check_records(file: FileInput, options: Source) -> None:
    detected = file.format()
    if detected.problem:
        raise UserError(detected.problem)
    if file.has_conversations:
        raise UserError(
            f"{file.name} holds conversations, which cannot be cleaned. To take their text, name it with "
            "data.text_field, such as messages.content."
        )
    if not file.is_text:
        raise UserError(f"{file.name} holds token ids, which cannot be cleaned. Give the text instead.")
    if detected.kind != "text" or detected.doubt:
        check_reading([file], options)


def _skipped(source: str, record: Skipped) -> Item:
    if record.reason == "invalid Unicode":
        return removed(source, Reason.UNREADABLE, "it is not UTF-8; set data.encoding, such as cp1252")
    if record.bad:
        return removed(source, Reason.UNREADABLE, record.reason)
    is_short = record.reason == "too short"
    return (
        removed(source, Reason.TOO_SHORT, "by data.min_chars") if is_short else removed(source, Reason.EMPTY)
    )
