"""The text of a web page, by Resiliparse."""

import re
from bisect import bisect
from itertools import accumulate
from typing import Any

from resiliparse.extract.html2text import extract_plain_text
from resiliparse.parse.encoding import bytes_to_str, detect_encoding, map_encoding_to_html5
from resiliparse.parse.html import HTMLTree

_PAGE_START = re.compile(
    r"(?is)\s*+(<\?xml[^>]*>\s*+|<!--.{0,2000}?-->\s*+){0,8}<(!doctype\s+html|html|head|body)[\s>]"
)
_BLOCK_START = re.compile(r"(?i)\s*<(div|p|article|section|main|table|ul|ol|h[1-6])[\s>]")
_BLOCK_END = re.compile(r"(?i)</(div|p|article|section|main|table|ul|ol)>\Z")
_MARKDOWN = re.compile(r"(?m)^(```|#{1,6} \w|[-*] \w|\[[^\]\n]{1,200}\]\()")
_EXPONENT = re.compile(r"(?i)<sup>([-+\u2212]?\d+)</sup>")
# Resiliparse takes a lone character of three bytes for an icon, be it a word of Chinese. With a second one it stays.
_LONE_CHARACTER = re.compile(r">(\s*+(?:[\u0800-\ud7ff\uf900-\uffff]|&#?\w{1,32};))(?=\s*+<)")
_PADDING = "\ufdd0"
_PADDED = re.compile(f"[\ue000-\uf8ff]?{_PADDING}")
# XHTML may close these at once. To an HTML parser, all that follows is then their content.
_SELF_CLOSED = re.compile(r"(?i)<(title|script|style|textarea|iframe|a)\b([^<>]{0,1000}[\s\"']|)/>")
_MIN_CHARS_OF_AN_ARTICLE = 500
_LEVELS_OF_A_MENU = 4
_MIN_LINK_FRACTION_OF_A_MENU = 0.5
_LINE_END_SPACES = re.compile(r"(?<![^\S\n])[^\S\n]++(?=\n)")


def is_page(text: str) -> bool:
    return _PAGE_START.match(text) is not None


def is_html(text: str) -> bool:
    """A page, or a piece of one as a database holds it. Markdown may open and close with a tag too."""
    is_piece = (
        _BLOCK_START.match(text) and _BLOCK_END.search(text.rstrip()[-12:]) and not _MARKDOWN.search(text)
    )
    return bool(is_piece) or is_page(text)


def decode_page(page: bytes, charset: str | None) -> str:
    """UTF-8 comes first, as a page that was saved again keeps its old declaration."""
    declared = charset and map_encoding_to_html5(charset, fallback_utf8=False)
    return bytes_to_str(
        page, "utf-8", "replace", [declared or detect_encoding(page, from_html_meta=True) or "utf-8"]
    )


def html_to_text(page: str, main_content: bool) -> str:
    page = _EXPONENT.sub(r"^\1", _SELF_CLOSED.sub(r"<\1\2></\1>", page))
    tree: Any = HTMLTree.parse(_LONE_CHARACTER.sub(rf">\1{_PADDING}", page))
    if tree.body is None:  # a frameset
        return ""
    for code in _select(tree.body, "pre"):  # a blank line on both sides
        code.before(tree.create_element("p"))
        code.after(tree.create_element("p"))
    for reading in _select(tree.body, "rt, rp"):  # of the word before it
        reading.remove()
    for word in _select(tree.body, "p time, li time, td time, p button"):  # dropped otherwise
        word.replace_with(tree.create_text_node(word.text))
    if main_content:
        _protect_prose(tree)
        _protect_lists(tree)
    text = _PADDED.sub("", extract_plain_text(tree, main_content=main_content, alt_texts=False))
    return re.sub(r"\n{4,}", "\n\n\n", _LINE_END_SPACES.sub("", text)).strip("\n")


def _select(node: Any, selector: str) -> list[Any]:
    """A loop over the collection itself takes quadratic time, as each index wraps all its nodes."""
    return list(node.query_selector_all(selector).values())


def _protect_prose(tree: Any) -> None:
    """Resiliparse drops an element by words in its class or id, such as a wrapper that is `with-sidebar`."""
    for section in _select(tree.body, "section[id], .section[id]"):
        if section.query_selector("p") is not None:
            section.remove_attribute("id")  # made from its heading, which may be "Search" or "Cookies"
    paragraphs = _select(tree.body, "p")
    ends = list(accumulate((len(paragraph.text) for paragraph in paragraphs), initial=0))
    if ends[-1] < _MIN_CHARS_OF_AN_ARTICLE:
        return
    # What encloses the middle half of the paragraphs' text is no boilerplate.
    node, last = (paragraphs[bisect(ends, ends[-1] * share) - 1] for share in (0.25, 0.75))
    while node is not None:
        if node.contains(last):
            node.remove_attribute("class")
            node.remove_attribute("id")
        node = node.parent_element


def _protect_lists(tree: Any) -> None:
    """Resiliparse takes any list within a few levels of the body for a menu."""
    for listing in _select(tree.body, "ul:not(li ul)"):
        linked = sum(len(link.text.strip()) for link in _select(listing, "a"))
        if linked < _MIN_LINK_FRACTION_OF_A_MENU * len(" ".join(listing.text.split())):
            for _ in range(_LEVELS_OF_A_MENU):
                wrapper = tree.create_element("div")
                listing.before(wrapper)
                wrapper.append_child(listing)
