"""Real documents of several kinds, and the faults that `cleaning.py` plants among them."""

import base64
import gzip
import json
import random
import re
import runpy
import sysconfig
from collections.abc import Callable
from pathlib import Path

from common import real_data

fetch: Callable[[str], Path] = runpy.run_path(str(Path(__file__).parents[1] / "scripts/fetch_text.py"))[
    "fetch"
]

MENU = "Home | News | Archive | About us | Contact\nSign in or create an account\n\n"
FOOTER = (
    "\n\nShare this page with a friend\nCopyright 2019 Example Press. All rights reserved. Privacy and terms."
)


def wikipedia(name: str) -> list[str]:
    text = gzip.decompress(real_data(f"wikitext-2/{name}.txt.gz").read_bytes()).decode()
    return re.split(r"\n \n(?= = [^=\n]+ = \n \n)", text)[1:]


def manual(name: str) -> list[str]:
    with gzip.open(real_data(f"pydocs/{name}.jsonl.gz"), "rt", encoding="utf-8") as file:
        return [json.loads(line)["text"] for line in file]


def grouped(pieces: list[str], min_chars: int) -> list[str]:
    documents = [""]
    for piece in pieces:
        if len(documents[-1]) >= min_chars:
            documents.append("")
        documents[-1] += piece + "\n\n"
    return [document.strip("\n") for document in documents[:-1]]


def declaration(*languages: str) -> list[str]:
    pages = [(fetch("udhr") / f"{language}.html").read_text("utf-8") for language in languages]
    return [text for page in pages for text in grouped(re.findall(r"<p>(.*?)</p>", page), 250)]


def good_documents() -> dict[str, list[str]]:
    """By kind. Code is given as bare text, without the file names that would betray it."""
    library = Path(sysconfig.get_path("stdlib"))
    modules = [
        path
        for path in sorted((*library.glob("*.py"), *library.glob("[ac-df-z]*/*.py")))
        if "test" not in str(path)
    ]
    headers = sorted(Path(sysconfig.get_path("include")).rglob("*.h"))
    poems = (fetch("fortunes-zh") / "games/fortunes/tang300").read_text("utf-8")
    german = sorted((fetch("fortunes-de") / "games/fortunes/de").glob("gedichte"))
    kinds = {
        "Wikipedia": wikipedia("train"),
        "Python manual": manual("train"),
        "Python code": [path.read_text("utf-8") for path in modules],
        "C headers": [path.read_text("utf-8") for path in headers],
        "Shakespeare": grouped(real_data("tinyshakespeare.txt").read_text("utf-8").split("\n\n"), 1500),
        "German verse": [poem for path in german for poem in path.read_text("utf-8").split("\n%\n")],
        "Tang poems": re.sub(r"\x1b\[\d*m", "", poems).split("\n%\n"),
        "Chinese, Japanese, Korean": declaration("cmn_hans", "jpn", "kor"),
        "Thai, Lao, Khmer, Burmese": declaration("tha", "lao", "khm", "mya"),
        "Hindi, Bengali, Tamil": declaration("hin", "ben", "tam"),
        "Arabic, Russian, Finnish, Swahili": declaration("arb", "rus", "fin", "swh"),
    }
    return {
        kind: [text for text in dict.fromkeys(texts) if len(text.encode()) > 80]
        for kind, texts in kinds.items()
    }


def near_copy(text: str, rng: random.Random) -> str:
    """One stretch of five characters is replaced in every 600, and a line is added."""
    for _ in range(len(text) // 600):
        at, source = rng.randrange(len(text)), rng.randrange(len(text))
        text = text[:at] + text[source : source + 5] + text[at + 5 :]
    return f"{text}\nMirrored on {rng.randint(1, 28)} May"


def leak(held_out: str, rng: random.Random) -> str:
    """Forty words of it, in capitals and wrapped otherwise."""
    words = re.findall(r"\S*\w\S*", held_out)
    start = rng.randrange(len(words) - 40)
    return "\n".join(" ".join(words[at : at + 10]).upper() for at in range(start, start + 40, 10))


def junk(text: str, rng: random.Random) -> dict[str, str]:
    """One of each kind, made from the words of an English text."""
    words = re.findall(r"[a-z]{5,}", text)

    def phrase(count: int) -> str:
        return " ".join(rng.choices(words, k=count))

    return {
        "keywords": phrase(300),
        "one phrase over and over": f"Buy the best {phrase(3)} now! " * 40,
        "a menu": "\n".join(phrase(rng.randint(1, 2)).title() for _ in range(40)),
        "numbers": "\n".join(" ".join(str(rng.randrange(10**5)) for _ in range(8)) for _ in range(40)),
        "base64": base64.encodebytes(rng.randbytes(1500)).decode(),
        "random letters": " ".join(
            "".join(rng.choices("abcdefghijklmnopqrstuvwxyz", k=6)) for _ in range(200)
        ),
        "mojibake": text[:2000].replace("e", "\xe9").encode().decode("latin-1"),
        "hashtags": " ".join(f"#{word}" for word in rng.choices(words, k=40)),
    }


def english_documents() -> list[str]:
    """Encyclopaedias, dictionaries and manuals, in documents of a few kilobytes."""
    texts = wikipedia("train") + wikipedia("test") + manual("train") + manual("val")
    for package in ("dict-gcide", "dict-wn", "dict-foldoc"):
        (path,) = fetch(package).glob("dictd/*.dict.dz")
        texts.append(re.sub(r"\n(?=\S)", "\n\n", gzip.decompress(path.read_bytes()).decode(errors="ignore")))
    texts += [path.read_text("utf-8") for path in sorted(fetch("linux-doc-6.1").rglob("*.rst.txt"))]
    texts += [path.read_text("utf-8", "ignore") for path in sorted(fetch("perl-doc").rglob("*.pod"))]
    return [document for text in texts for document in grouped([*re.split(r"\n ?\n+", text), ""], 4000)]
