"""From files of each format to their text."""

import bz2
import gzip
import io
import json
import lzma
import random
import textwrap

import docx
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from piles import page, pdf, prose, real_text, tarred, warc_record, zipped

from kilnlm.config.cleaning import CleanConfig
from kilnlm.config.data import Source
from kilnlm.curation.extraction import items
from kilnlm.curation.extraction.extractor import extract
from kilnlm.curation.extraction.pile_reader import PileReader
from kilnlm.data.readers.file_input import FileInput
from kilnlm.data.readers.formats.text_io import zstd

TEXT, OTHER = prose(1), prose(2)
ACCENTED = "Größere Straßen führen über die Brücke zum Café, wo die Gäste frühstücken. " * 3 + "Schluß."


def read(name, content, source=None, **keys):
    """The text of each document, or why it is removed, by its source."""
    content = content.encode() if isinstance(content, str) else content
    options, config = Source(path=name, **source or {}), CleanConfig(**keys)
    file = FileInput(name, len(content), "", lambda: io.BytesIO(content), options)
    extracted = [extract(item, config) for item in PileReader(options, config).read(name, file)]
    return {item.source: item.removal.reason.value if item.removal else item.content for item in extracted}


def test_a_page_gives_its_main_text():
    assert read("a.html", page(TEXT)) == {"a.html": TEXT}
    assert "Shop" in read("a.html", page(TEXT), main_content=False)["a.html"]


@pytest.mark.parametrize(
    "layout",
    [
        '<div class="page modal">{}{}</div>',
        '<div id="sidebar">{}{}</div>',
        '<main>{}<section id="menu">{}</section></main>',
    ],
)
def test_prose_is_not_lost_to_a_word_in_a_class_or_id(layout):
    paragraphs = [prose(1, 1), prose(2, 1), "The menu lists the modes."]
    body = layout.format(f"<p>{paragraphs[0]}</p><p>{paragraphs[1]}</p>", f"<p>{paragraphs[2]}</p>")
    around = '<div class="sidebar"><p>Our other sites</p></div><ul><li><a href="/">Home</a></li></ul>'
    assert read("a.html", f"<html><body>{around}{body}</body></html>") == {"a.html": "\n\n".join(paragraphs)}


def test_a_page_of_very_many_elements_is_read_within_the_limit_on_seconds():
    links = '<li><a href="/">Home</a></li>' * 20_000
    body = f"<ul>{links}</ul>" + "<p>A line.</p>" * 20_000
    assert read("a.html", f"<html><body>{body}</body></html>")["a.html"].count("A line.") == 20_000


def test_a_page_keeps_the_shape_of_its_paragraphs_lists_and_code():
    body = (
        "<h1>Title</h1><p>One\n  &amp; two.</p><ul><li>apples<ul><li>green</li></ul></li><li>pears</li></ul>"
        "<ol><li>first</li><li>second</li></ol><pre><code>def f():\n    return 1 &lt; 2</code></pre><p>End.</p>"
    )
    assert read("a.html", f"<html><body>{body}</body></html>")["a.html"] == (
        "Title\n\nOne & two.\n\n  • apples\n    • green\n  • pears\n  1. first\n  2. second\n\n"
        "def f():\n    return 1 < 2\n\nEnd."
    )


@pytest.mark.parametrize(
    ("encoding", "head"),
    [
        ("utf-8", ""),
        ("utf-8-sig", ""),
        ("utf-16", ""),
        ("cp1252", ""),
        ("cp1252", '<meta charset="iso-8859-1">'),
        ("cp1252", '<meta http-equiv="Content-Type" content="text/html; charset=windows-1252">'),
        ("utf-8", '<meta charset="iso-8859-1">'),  # saved again, with its old header
    ],
)
def test_a_page_in_any_encoding(encoding, head):
    assert read("a.htm", page(ACCENTED, head).encode(encoding)) == {"a.htm": ACCENTED}


def test_a_page_is_known_without_its_name_and_within_a_record():
    assert read("index.php?id=3", page(TEXT)) == {"index.php?id=3": TEXT}
    records = [page(TEXT), f"<div><p>{ACCENTED}</p></div>", "Write <p> to begin a paragraph."]
    lines = "".join(json.dumps({"text": text}) + "\n" for text in records)
    assert list(read("a.jsonl", lines).values()) == [TEXT, ACCENTED, records[2]]


@pytest.mark.parametrize(
    ("html", "text"),
    [
        ("我<b>不</b>同意<a>文档</a>和<a>手册</a>。", "我不同意文档和手册。"),
        ("<b>&euro;</b>5, <i>a</i> &mdash; <i>b</i><i>&#xe900;</i>", "€5, a \u2014 b"),
        (
            "On <time>3 May</time>, press <button>OK</button> 10<sup>6</sup> times.",
            "On 3 May, press OK 10^6 times.",
        ),
        ("<ruby>吾輩<rp>(</rp><rt>わがはい</rt><rp>)</rp></ruby>は猫", "吾輩は猫"),
    ],
)
def test_no_word_of_a_sentence_is_lost_or_changed(html, text):
    assert read("a.html", f"<html><body><p>{html}</p></body></html>") == {"a.html": text}


def test_markdown_between_tags_is_no_page_and_a_page_named_like_code_is_one():
    markdown = '<div align="center">Logo</div>\n\n## Use\n\n```\nif x <y:\n    go()\n```\n\n<p>End</p>'
    assert read("a.md", markdown) == {"a.md": markdown}
    assert read("a.jsonl", json.dumps({"text": markdown})) == {"a.jsonl, line 1": markdown}
    assert read("a.php", page(TEXT)) == {"a.php": TEXT}
    assert read("a.php", page("<?php echo 1; ?>")) == {"a.php": page("<?php echo 1; ?>")}


def test_json_with_several_prose_fields_is_not_taken_for_settings():
    assert read("a.json", json.dumps({"question": TEXT, "answer": OTHER})) == {"a.json": "unreadable"}


def test_bad_records_cost_only_themselves():
    lines = [json.dumps({"text": TEXT}), "{oops", "{oops", json.dumps({"text": OTHER})]
    assert list(read("a.jsonl", "\n".join(lines)).values()) == [TEXT, "unreadable", "unreadable", OTHER]


def test_a_page_saved_as_one_file():
    mhtml = (
        'From: <Saved by Blink>\r\nMIME-Version: 1.0\r\nContent-Type: multipart/related;\r\n\tboundary="--B"\r\n\r\n'
        "----B\r\nContent-Type: text/html\r\nContent-Transfer-Encoding: quoted-printable\r\n\r\n"
        "<html><body><p>Caf=C3=A9 au l=\r\nait</p></body></html>\r\n----B--\r\n"
    )
    assert read("a.mhtml", mhtml) == {"a.mhtml": "Café au lait"}


@pytest.mark.parametrize("compress", [gzip.compress, bz2.compress, lzma.compress, zstd.compress])
def test_any_file_may_be_compressed(compress):
    assert read("a", compress(page(TEXT).encode())) == {"a": TEXT}
    assert read("a", compress(tarred({"b.txt": TEXT}))) == {"a/b.txt": TEXT}


def response(body, *headers, status="200 OK"):
    return "\r\n".join([f"HTTP/1.1 {status}", *headers, "", ""]).encode() + body


def test_a_crawl():
    packed = gzip.compress(page(TEXT).encode())
    chunked = b"%x\r\n%s\r\n0\r\n\r\n" % (len(packed), packed)
    html = "Content-Type: text/html"
    russian = "Съешь же ещё этих мягких французских булок"
    records = [
        warc_record("warcinfo", "", b"software: test", "application/warc-fields"),
        warc_record(
            "request", "http://a.test/1", b"GET /1 HTTP/1.1\r\n\r\n", "application/http; msgtype=request"
        ),
        warc_record(
            "response",
            "http://a.test/1",
            response(chunked, html, "Content-Encoding: gzip", "Transfer-Encoding: chunked"),
        ),
        warc_record(
            "response", "http://a.test/2", response(page(russian).encode("koi8-r"), f"{html}; charset=KOI8-R")
        ),
        warc_record(
            "response", "http://a.test/3", response(page(TEXT).encode(), html, status="404 Not Found")
        ),
        warc_record("response", "http://a.test/4", response(b"\x89PNG", "Content-Type: image/png")),
        warc_record("response", "http://a.test/5", response(b"not gzip", html, "Content-Encoding: gzip")),
        warc_record("conversion", "http://a.test/6", OTHER.encode(), "text/plain"),
    ]
    found = read("c.warc.gz", b"".join(map(gzip.compress, records)))
    assert list(found) == [f"c.warc.gz, http://a.test/{number}" for number in range(1, 7)]
    assert list(found.values()) == [TEXT, russian, "not a document", "not a document", "damaged", OTHER]


@pytest.mark.parametrize("compress", [bytes, gzip.compress])
def test_a_crawl_that_breaks_off_keeps_its_whole_records(compress):
    records = [
        warc_record("conversion", name, text.encode(), "text/plain")
        for name, text in (("1", TEXT), ("2", prose(2, 50)))
    ]
    first, *rest = read("c.wet", b"".join(map(compress, records))[:-100]).values()
    assert first == TEXT and set(rest) == {"damaged"}


def set_lines(lines, top, font="Helvetica"):
    return [(font, 72, top - 12 * number, line) for number, line in enumerate(lines)]


def test_a_pdf_gives_paragraphs_without_its_running_heads():
    paragraphs = [prose(seed, 1) for seed in range(6)]
    pages = [
        [
            ("Helvetica", 72, 800, "A Book of Rivers"),
            *set_lines(textwrap.wrap(paragraphs[2 * number], 80), 700),
            *set_lines(textwrap.wrap(paragraphs[2 * number + 1], 80), 600),
            ("Helvetica", 300, 40, str(number + 9)),
        ]
        for number in range(3)
    ]
    assert read("a.pdf", pdf(*pages)) == {"a.pdf": "\n\n".join(paragraphs)}


def test_a_pdf_keeps_its_lists_and_code_and_joins_broken_words():
    lines = [
        "A line that runs all the way to the right margin and ends in a bro-",
        "ken word:",
        "- apples",
        "- pears",
    ]
    code = [("Courier", 72, 600, "if ripe:"), ("Courier", 96, 588, "pick")]
    assert read("a.pdf", pdf(set_lines(lines, 700) + code))["a.pdf"] == (
        "A line that runs all the way to the right margin and ends in a broken word:\n"
        "- apples\n- pears\n\nif ripe:\n    pick"
    )


def test_a_real_pdf_gives_the_paragraphs_of_the_same_book_as_a_page():
    book = real_text("debian-reference-en") / "debian-reference"
    (text,) = read("a.pdf", (book / "debian-reference.en.pdf").read_bytes()).values()
    (chapter,) = read("a.html", (book / "ch03.en.html").read_bytes()).values()
    paragraphs = [
        line for line in chapter.split("\n") if len(line) > 150 and line.isascii() and '"' not in line
    ]
    whole = [paragraph for paragraph in paragraphs if f"\n{paragraph}\n" in text]
    assert len(whole) > 0.7 * len(paragraphs) > 5
    assert "Debian Reference 1" not in text


def test_a_pdf_that_gives_no_text_says_why():
    encryption = (
        f"/Encrypt << /Filter /Standard /V 1 /R 2 /P -4 /O <{'ab' * 32}> /U <{'cd' * 32}> >> /ID [<00> <00>]"
    )
    members = {
        "scan.pdf": pdf([], [("Helvetica", 300, 40, "2")]),
        "locked.pdf": pdf(set_lines([TEXT[:80]], 700), trailer=encryption),
        "broken.pdf": b"%PDF-1.4\n" + bytes(range(256)),
        "zeros.pdf": bytes(2000),
    }
    assert list(read("a.zip", zipped(members)).values()) == ["scanned PDF", "encrypted", "damaged", "damaged"]


def epub(**more):
    xhtml = '<?xml version="1.0"?><html xmlns="http://www.w3.org/1999/xhtml"><head><title/></head><body>{}</body></html>'
    package = (
        '<package xmlns="http://www.idpf.org/2007/opf"><manifest>'
        '<item id="a" href="text/a%20b.xhtml" media-type="application/xhtml+xml"/>'
        '<item id="z" href="z.xhtml" media-type="application/xhtml+xml"/>'
        '<item id="n" href="nav.xhtml" media-type="application/xhtml+xml" properties="nav"/></manifest>'
        '<spine><itemref idref="n"/><itemref idref="z"/><itemref idref="a"/></spine></package>'
    )
    members = {
        "mimetype": "application/epub+zip",
        "META-INF/container.xml": '<container><rootfiles><rootfile full-path="O/p.opf"/></rootfiles></container>',
        "O/p.opf": package,
        "O/text/a b.xhtml": xhtml.format("<h1>Two</h1><p>Später.</p>"),
        "O/z.xhtml": xhtml.format("<h1>One</h1><p>First.</p>"),
        "O/nav.xhtml": xhtml.format("<p>Contents</p>"),
    }
    return zipped(members | more)


def test_an_epub_is_read_in_the_order_of_its_spine():
    assert read("a.epub", epub()) == {"a.epub": "One\n\nFirst.\n\nTwo\n\nSpäter."}
    encryption = '<encryption><CipherReference URI="{}"/></encryption>'
    assert read("a.epub", epub(**{"META-INF/encryption.xml": encryption.format("O/z.xhtml")})) == {
        "a.epub": "encrypted"
    }
    assert (
        "First" in read("a.epub", epub(**{"META-INF/encryption.xml": encryption.format("O/f.otf")}))["a.epub"]
    )


def test_a_docx_keeps_its_paragraphs_lists_tables_and_code():
    document, file = docx.Document(), io.BytesIO()
    document.sections[0].header.add_paragraph("Confidential")
    document.add_heading("Title")
    document.add_paragraph("One ").add_run("bold").bold = True
    for text, style in (
        ("apples", "List Bullet"),
        ("pears", "List Bullet"),
        ("if x:", "macro"),
        ("    y", "macro"),
    ):
        document.add_paragraph(text, style)
    for cell, text in zip(document.add_table(2, 2)._cells, "abcd", strict=True):
        cell.text = text
    document.save(file)
    assert read("a.docx", file.getvalue()) == {
        "a.docx": "Title\n\nOne bold\n\n• apples\n• pears\n\nif x:\n    y\n\na\tb\nc\td"
    }


@pytest.mark.parametrize("pack", [zipped, tarred, lambda members: tarred(members, "gz")])
def test_an_archive_holds_all_that_a_folder_may(pack):
    parquet = io.BytesIO()
    pq.write_table(pa.table({"text": [TEXT]}), parquet)
    members = {
        "site/a.html": page(TEXT),
        "site/a_files/app.js": "var a = 1;",
        "rows.jsonl.gz": gzip.compress(
            json.dumps({"text": TEXT}).encode() + b"\n{oops\n" + json.dumps({"text": OTHER}).encode()
        ),
        "rows.parquet": parquet.getvalue(),
        "inner.zip": zipped({"deep.tar": tarred({"b.txt": OTHER})}),
        "settings.json": '{"name": "site", "version": "1.0"}',
        "cut.json": '{"text": "Once upon',
        "one.json": json.dumps({"body": TEXT}),
        "photo.jpg": bytes(range(256)),
        "sheet.xlsx": zipped({"[Content_Types].xml": ""}),
        "old.doc": b"\xd0\xcf\x11\xe0" + bytes(600),
        "latin.txt": ACCENTED.encode("cp1252"),
        "__MACOSX/._a.html": "x",
        "nothing.txt": "",
    }
    assert {source.removeprefix("p/"): found for source, found in read("p", pack(members)).items()} == {
        "site/a.html": TEXT,
        "site/a_files/app.js": "not a document",
        "rows.jsonl.gz, line 1": TEXT,
        "rows.jsonl.gz, line 2": "unreadable",
        "rows.jsonl.gz, line 3": OTHER,
        "rows.parquet, row 1": TEXT,
        "inner.zip/deep.tar/b.txt": OTHER,
        "settings.json": "not a document",
        "cut.json": "unreadable",
        "one.json, line 1": TEXT,
        "photo.jpg": "not a document",
        "sheet.xlsx": "unsupported format",
        "old.doc": "unsupported format",
        "latin.txt": "unreadable",
        "__MACOSX/._a.html": "not a document",
        "nothing.txt": "empty",
    }


def test_the_options_of_data_apply_within_an_archive():
    found = read("p.zip", zipped({"latin.txt": ACCENTED.encode("cp1252")}), {"encoding": "cp1252"})
    assert found == {"p.zip/latin.txt": ACCENTED}


def test_a_damaged_or_encrypted_member_costs_only_itself():
    archive = bytearray(zipped({"a.txt": TEXT, "b.txt": TEXT, "c.txt": OTHER}))
    archive[100] ^= 0xFF
    archive[archive.rindex(b"b.txt") - 38] |= 1  # the flags, in the central directory
    assert list(read("p.zip", bytes(archive)).values()) == ["damaged", "encrypted", OTHER]


@pytest.mark.parametrize(
    "damage", [lambda tar, at: tar[:at], lambda tar, at: tar[:at] + b"?" + tar[at + 1 :]]
)
def test_a_tar_that_loses_its_later_members_says_so(damage):
    archive = tarred({"a.txt": TEXT, "b.txt": OTHER})
    assert read("p.tar", damage(archive, archive.index(b"b.txt"))) == {
        "p.tar/a.txt": TEXT,
        "p.tar": "damaged",
    }


def test_limits_on_nesting_and_size():
    nested = zipped({"a.txt": TEXT, "b.zip": zipped({"c.zip": zipped({"d.txt": TEXT})})})
    assert read("p.zip", nested, max_archive_depth=2) == {
        "p.zip/a.txt": TEXT,
        "p.zip/b.zip/c.zip": "over a limit",
    }
    bomb = zipped({"a.txt": TEXT, "b.txt": "a" * 10**6})
    assert read("p.zip", bomb, max_document_bytes=10**4) == {"p.zip/a.txt": TEXT, "p.zip": "over a limit"}
    swollen = gzip.compress(page("a" * 10**6).encode())
    assert read("a.html.gz", swollen, max_document_bytes=10**4) == {"a.html.gz": "over a limit"}
    assert read("a.epub", epub(big="a" * 10**6), max_document_bytes=10**4) == {"a.epub": "over a limit"}


def test_no_damage_to_a_file_raises():
    rng = random.Random(0)
    samples = [
        epub(),
        pdf(set_lines([TEXT[:80]], 700)),
        tarred({"a.html": page(TEXT)}, "xz"),
        zipped({"a.txt": TEXT}),
    ]
    samples.append(warc_record("response", "u", response(page(TEXT).encode(), "Content-Type: text/html")))
    outcomes = set()
    for sample in samples * 20:
        at = rng.randrange(len(sample))
        outcomes.update(
            read("f", sample[:at] + rng.choice([b"", rng.randbytes(4) + sample[at + 4 :]])).values()
        )
    assert "damaged" in outcomes


@given(st.lists(st.text("ab \n", max_size=300), max_size=6))
def test_a_long_text_is_cut_into_parts_that_add_up(pieces):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(items, "MAX_DOCUMENT_CHARS", 40)
        parts = dict(items.in_parts("a", pieces))
    assert "".join(parts.values()) == "".join(pieces)
    assert all(len(text) <= 40 for text in parts.values())
