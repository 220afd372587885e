"""From an item to its text, in a worker process."""

import faulthandler
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from kilnlm.config.cleaning import CleanConfig
from kilnlm.curation.extraction.html_text import decode_page, html_to_text, is_html
from kilnlm.curation.extraction.items import CannotExtract, Item
from kilnlm.curation.reasons import Reason, Removal
from kilnlm.runtime.errors import first_line


def extract(item: Item, config: CleanConfig) -> Item:
    """The item with its text as its content, or with a removal."""
    if item.removal:
        return item
    if item.format == "text" and isinstance(item.content, str) and is_html(item.content):
        item = item._replace(format="html")
    if item.format in ("text", "markdown", "code"):
        return item
    try:
        with _exit_after(config.max_document_seconds):
            text = _to_text(item, config)
    except CannotExtract as error:
        return item._replace(content="", removal=error.removal)
    except (ImportError, MemoryError):
        raise
    except Exception as error:  # the parsers raise errors of every kind at a damaged file
        return item._replace(content="", removal=Removal(Reason.DAMAGED, first_line(error)))
    if not text.strip():
        return item._replace(content="", removal=Removal(Reason.EMPTY, "it has no main text"))
    return item._replace(content=text)


def _to_text(item: Item, config: CleanConfig) -> str:
    if isinstance(item.content, str):
        return html_to_text(item.content, config.main_content)
    if item.format == "html":
        return html_to_text(decode_page(item.content, item.charset), config.main_content)
    if item.format == "pdf":
        from kilnlm.curation.extraction.pdf_text import pdf_to_text

        return pdf_to_text(item.content)
    from kilnlm.curation.extraction.zipped_documents import docx_to_text, epub_to_text

    return (epub_to_text if item.format == "epub" else docx_to_text)(item.content)


@contextmanager
def _exit_after(seconds: int) -> Iterator[None]:
    """Nothing else interrupts a parser's C code. The pipeline then finds the item that ended the process."""
    with Path(os.devnull).open("wb") as nowhere:
        faulthandler.dump_traceback_later(seconds, exit=True, file=nowhere)
        try:
            yield
        finally:
            faulthandler.cancel_dump_traceback_later()
