"""The text of a PDF, by PDFium. A PDF holds only placed characters, so paragraphs are found from their places."""

import ctypes
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from itertools import groupby, pairwise
from typing import NamedTuple

import pypdfium2 as pdfium

from kilnlm.curation.extraction.items import CannotExtract
from kilnlm.curation.reasons import Reason

_MIN_CHARS_PER_PAGE = 20  # a scan may have a stamp or a page number as text
_MARGIN_LINES = 2  # at the top and the bottom of a page, where running heads and page numbers stand
_MIN_PAGES_WITH_RUNNING_HEAD = 3
_PARAGRAPH_GAP = 1.25  # times the usual distance between lines
_MIN_WRAPPED_CHARS = 45  # a page of shorter lines is verse or a list
_MAX_INDENT = 40
_SOFT_HYPHENS = "\x02\ufffe\xad"  # the first two are PDFium's marks for a hyphen that ends a line
_LINE = re.compile(r"\S([^\r\n\x02\ufffe]*[^\s])?[\x02\ufffe]?")
_LIST_MARK = re.compile(r"([\u2022\u25e6\u25aa\u2013*-]|\d{1,2}[.)])\s")
_MONOSPACE_FONT = re.compile(rb"(?i)mono|courier|consol|menlo|typewriter|cmtt|sftt")
_FONT_NAME_BYTES = 256
_WITHOUT_SPACES = re.compile("[\u0e00-\u0eff\u3000-\u30ff\u3400-\u9fff\uff00-\uffef]")


class _Line(NamedTuple):
    text: str
    left: float
    right: float
    baseline: float
    is_monospace: bool

    @property
    def character_width(self) -> float:
        return (self.right - self.left) / len(self.text)


def pdf_to_text(content: bytes) -> str:
    try:
        with closing(pdfium.PdfDocument(content)) as document:
            pages = [list(_read_lines(page)) for page in document]
    except pdfium.PdfiumError as error:
        if error.err_code in (pdfium.raw.FPDF_ERR_PASSWORD, pdfium.raw.FPDF_ERR_SECURITY):
            raise CannotExtract(Reason.ENCRYPTED, "it needs a password") from None
        raise
    if sum(len(line.text) for page in pages for line in page) < _MIN_CHARS_PER_PAGE * len(pages):
        raise CannotExtract(Reason.SCANNED, "it has no text layer; OCR, such as ocrmypdf, adds one")
    return _join_lines(_without_running_heads(pages))


def _read_lines(page: pdfium.PdfPage) -> Iterator[_Line]:
    with closing(page), closing(page.get_textpage()) as text_page:
        # One by one, as the indices of `get_text_range` are not those of the characters' boxes.
        handle, code_at = text_page.raw, pdfium.raw.FPDFText_GetUnicode
        characters = "".join(
            [chr(code_at(handle, index) or 0xFFFD) for index in range(text_page.count_chars())]
        )
        x, y = ctypes.c_double(), ctypes.c_double()
        for match in _LINE.finditer(characters):
            first, last = match.start(), match.end() - 1
            pdfium.raw.FPDFText_GetCharOrigin(handle, first, x, y)
            right = text_page.get_charbox(last, loose=True)[2]
            is_monospace = all(
                _is_monospace(text_page, index) for index in (first, (first + last) // 2, last)
            )
            # Characters beyond 16 bits come as surrogate pairs.
            text = match[0].encode("utf-16", "surrogatepass").decode("utf-16", "replace")
            yield _Line(text, x.value, right, y.value, is_monospace)


def _is_monospace(text_page: pdfium.PdfTextPage, index: int) -> bool:
    """A space that PDFium has put in has no font, and does not count against it."""
    name = ctypes.create_string_buffer(_FONT_NAME_BYTES)
    length = pdfium.raw.FPDFText_GetFontInfo(text_page, index, name, _FONT_NAME_BYTES, None)
    return length == 0 or _MONOSPACE_FONT.search(name.value) is not None


def _without_running_heads(pages: list[list[_Line]]) -> list[list[_Line]]:
    """They recur at the same height in the margin of several pages, with only their numbers changed."""

    def pattern(line: _Line) -> tuple[str, int]:
        return re.sub(r"\d+", "0", line.text), round(line.baseline)

    def margin(page: list[_Line]) -> set[_Line]:
        by_height = sorted(page, key=lambda line: line.baseline)
        return {*by_height[:_MARGIN_LINES], *by_height[-_MARGIN_LINES:]}

    margins = list(map(margin, pages))
    counts = Counter(key for lines in margins for key in set(map(pattern, lines)))
    return [
        [line for line in page if line not in lines or counts[pattern(line)] < _MIN_PAGES_WITH_RUNNING_HEAD]
        for page, lines in zip(pages, margins, strict=True)
    ]


def _join_lines(pages: list[list[_Line]]) -> str:
    lines = [line for page in pages for line in page]
    drops = Counter(round(above.baseline - line.baseline) for above, line in pairwise(lines))
    usual_drop = next((drop for drop, _ in drops.most_common() if drop > 0), 0)
    parts: list[str] = []
    above = None
    for page in pages:
        for line, indent in zip(page, _indents(page), strict=True):
            if above:
                parts.append(_gap(above, line, page, usual_drop))
            parts.append(" " * indent + line.text.rstrip(_SOFT_HYPHENS))
            above = line
    return "".join(parts)


def _indents(page: list[_Line]) -> Iterator[int]:
    """In characters, from the left edge of each block of code."""
    for is_code, group in groupby(page, key=lambda line: line.is_monospace and line.character_width > 0):
        block = list(group)
        left = min(line.left for line in block)
        for line in block:
            yield min(round((line.left - left) / line.character_width), _MAX_INDENT) if is_code else 0


def _gap(above: _Line, line: _Line, page: list[_Line], usual_drop: float) -> str:
    """What stands between two lines: nothing, a space, a line end or a blank line."""
    if above.text[-1] in _SOFT_HYPHENS:
        return ""
    drop = above.baseline - line.baseline
    if drop > _PARAGRAPH_GAP * usual_drop:
        return "\n\n"
    if line.is_monospace or above.is_monospace or _LIST_MARK.match(line.text):
        return "\n"
    # A line was wrapped if the next one's first word would not have fitted into its column.
    column = sorted(other.right for other in (above, *page) if other.left < above.right)
    column_right = column[len(column) * 9 // 10] if column else above.right
    is_unspaced = _WITHOUT_SPACES.match(line.text) and _WITHOUT_SPACES.match(above.text[-1])
    first_word = line.text[:2] if is_unspaced else line.text.split()[0]
    is_mid_sentence = above.text[-1].isalpha() and line.text[0].islower()
    if above.right + (len(first_word) + 2) * line.character_width < column_right and not is_mid_sentence:
        return "\n" if drop > 0 else "\n\n"
    if not is_unspaced and len(above.text) < _MIN_WRAPPED_CHARS:
        return "\n"
    return "" if is_unspaced else " "
