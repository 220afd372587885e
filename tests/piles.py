"""Made-up documents in the formats that `kilnlm clean` reads, and what a corpus holds."""

import gzip
import io
import json
import random
import tarfile
import zipfile
from pathlib import Path

import pyarrow.parquet as pq
import pytest

REAL_TEXT = Path(__file__).parents[1] / "build/text"
_NOUNS = (
    "harbour farmer village teacher river garden winter letter market engine mountain kitchen doctor island story "
    "window soldier forest bridge morning painter library captain weather church journey neighbour question road"
)
_VERBS = "reached watched followed changed described remembered crossed opened left found carried visited"
_ADJECTIVES = "old quiet narrow famous distant heavy bright empty careful strange northern little"


def sentence(rng):
    def phrase():
        return f"the {rng.choice(_ADJECTIVES.split())} {rng.choice(_NOUNS.split())}"

    return f"{phrase().capitalize()} of {phrase()} {rng.choice(_VERBS.split())} {phrase()} and {phrase()}."


def prose(seed, paragraphs=3):
    rng = random.Random(seed)
    return "\n\n".join(" ".join(sentence(rng) for _ in range(4)) for _ in range(paragraphs))


def page(text, head=""):
    body = "".join(f"<p>{paragraph}</p>" for paragraph in text.split("\n\n"))
    menu = '<nav><ul><li><a href="/">Home</a></li><li><a href="/shop">Shop</a></li></ul></nav>'
    return (
        f"<!doctype html><html><head>{head}<title>Site</title><script>track()</script></head><body>{menu}"
        f"<article>{body}</article><footer>Imprint</footer></body></html>"
    )


def pdf(*pages, trailer=""):
    """Each page is a list of (font, x, y, text)."""
    kids = " ".join(f"{3 + 2 * number} 0 R" for number in range(len(pages)))
    objects = ["<< /Type /Catalog /Pages 2 0 R >>", f"<< /Type /Pages /Kids [{kids}] /Count {len(pages)} >>"]
    fonts = " ".join(
        f"/{name} << /Type /Font /Subtype /Type1 /BaseFont /{name} >>" for name in ("Helvetica", "Courier")
    )
    for lines in pages:
        content = "\n".join(f"BT /{font} 10 Tf {x} {y} Td ({text}) Tj ET" for font, x, y, text in lines)
        objects += [
            f"<< /Type /Page /Parent 2 0 R /MediaBox [0 0 595 842] /Resources << /Font << {fonts} >> >> "
            f"/Contents {len(objects) + 2} 0 R >>",
            f"<< /Length {len(content)} >>\nstream\n{content}\nendstream",
        ]
    body = "".join(f"{number} 0 obj\n{text}\nendobj\n" for number, text in enumerate(objects, 1))
    return f"%PDF-1.4\n{body}trailer\n<< /Root 1 0 R {trailer} >>\n%%EOF\n".encode()


def zipped(members):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def tarred(members, compression=""):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode=f"w:{compression}") as archive:
        for name, content in members.items():
            content = content.encode() if isinstance(content, str) else content
            info = tarfile.TarInfo(name)
            info.size = len(content)
            archive.addfile(info, io.BytesIO(content))
    return buffer.getvalue()


def warc_record(kind, uri, block, content_type="application/http; msgtype=response"):
    header = f"WARC/1.0\r\nWARC-Type: {kind}\r\nWARC-Target-URI: {uri}\r\nContent-Type: {content_type}\r\n"
    return f"{header}Content-Length: {len(block)}\r\n\r\n".encode() + block + b"\r\n\r\n"


def write_jsonl(path, texts):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return path


def kept(corpus):
    """The texts by their sources. pyarrow reads the folder as it stands."""
    return {row["source"]: row["text"] for row in pq.read_table(corpus).to_pylist()}


def set_aside(corpus, kind="documents"):
    files = sorted(Path(corpus).glob(f"_removed/{kind}-*"))
    rows = [json.loads(line) for file in files for line in gzip.decompress(file.read_bytes()).splitlines()]
    return {row["source"]: row for row in rows}


def real_text(package):
    if not (REAL_TEXT / package).exists():
        pytest.skip("scripts/fetch_text.py has not fetched the real text")
    return REAL_TEXT / package
