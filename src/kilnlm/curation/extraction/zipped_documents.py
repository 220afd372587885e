"""The text of EPUB and DOCX files, both of which are zip archives."""

import io
import posixpath
import re
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote
from xml.etree import ElementTree
from zipfile import ZipFile

from kilnlm.curation.extraction.html_text import decode_page, html_to_text
from kilnlm.curation.extraction.items import CannotExtract
from kilnlm.curation.reasons import Reason

EPUB_INDEX = "META-INF/container.xml"
DOCX_BODY = "word/document.xml"
_EPUB_ENCRYPTION = "META-INF/encryption.xml"
_CODE_STYLE = re.compile(r"(?i)code|preformatted|macro")


def epub_to_text(content: bytes) -> str:
    """The chapters in reading order. ebooklib is under the AGPL, which would bind kilnlm's users."""
    with ZipFile(io.BytesIO(content)) as book:

        def elements(name: str, tag: str) -> Iterator[ElementTree.Element]:
            return ElementTree.fromstring(book.read(name)).iterfind(f".//{{*}}{tag}")

        package = next(elements(EPUB_INDEX, "rootfile")).attrib["full-path"]
        paths = {
            item.get("id"): posixpath.normpath(posixpath.join(package, "..", unquote(item.attrib["href"])))
            for item in elements(package, "item")
            if "nav" not in item.get("properties", "").split() and "html" in item.get("media-type", "")
        }
        spine = (paths.get(reference.get("idref")) for reference in elements(package, "itemref"))
        chapters = list(dict.fromkeys(filter(None, spine)))
        if _EPUB_ENCRYPTION in book.namelist():  # a free book has one too, for its fonts
            encrypted = {unquote(one.get("URI", "")) for one in elements(_EPUB_ENCRYPTION, "CipherReference")}
            if encrypted.intersection(chapters):
                raise CannotExtract(Reason.ENCRYPTED, "it has DRM")
        texts = [html_to_text(decode_page(book.read(path), "utf-8"), main_content=False) for path in chapters]
    return "\n\n".join(filter(None, texts))


def docx_to_text(content: bytes) -> str:
    """The body, without headers, footers and comments. Lists, tables and code have single line ends."""
    import docx

    document = docx.Document(io.BytesIO(content))
    style_names = {style.style_id: style.name or "" for style in document.styles}
    parts, previous_kind = [], "paragraph"
    for kind, text in _blocks(document.element.body, style_names):
        if text.strip() or kind == "code":
            parts += ["\n" if kind == previous_kind != "paragraph" else "\n\n", text]
            previous_kind = kind
    return "".join(parts[1:])


def _blocks(body: Any, style_names: dict[str, str]) -> Iterator[tuple[str, str]]:
    """python-docx's own walk leaves out content controls and tracked insertions."""
    for block in body.xpath(".//*[self::w:p or self::w:tr][not(ancestor::w:tr or ancestor::w:p)]"):
        if block.tag.endswith("}tr"):
            cells = (" ".join(map(_paragraph_text, cell.xpath(".//w:p"))) for cell in block.xpath(".//w:tc"))
            yield "table", "\t".join(cells)
            continue
        style, text = style_names.get(block.style, ""), _paragraph_text(block)
        is_list = style.startswith("List") or (
            block.xpath("w:pPr/w:numPr") and not style.startswith("Heading")
        )
        if is_list and text.strip():
            level = int(next(iter(block.xpath("w:pPr/w:numPr/w:ilvl/@w:val")), 0))
            yield "list", f"{'  ' * min(level, 9)}\u2022 {text}"
        else:
            yield ("code" if _CODE_STYLE.search(style) else "paragraph"), text


def _paragraph_text(paragraph: Any) -> str:
    runs = paragraph.xpath(".//w:r[not(ancestor::w:del or ancestor::w:moveFrom or ancestor::w:txbxContent)]")
    return "".join(run.text for run in runs)
