"""The stages that judge or change one document."""

import base64
import random
import re
import sysconfig
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from piles import prose, real_text

from kilnlm import UserError
from kilnlm.config.cleaning import CleanConfig
from kilnlm.curation.stages.decontamination import HeldOutIndex, write_index
from kilnlm.curation.stages.language import CODE, identify_language, parse_languages
from kilnlm.curation.stages.masking import mask
from kilnlm.curation.stages.minhash import band_hashes
from kilnlm.curation.stages.quality_filters import judge_quality, judge_repetition
from kilnlm.curation.stages.repeated_lines import cut_repeated_lines, line_hashes
from kilnlm.curation.stages.source_code import looks_like_code
from kilnlm.curation.stages.words import Words

CONFIG = CleanConfig()
RNG = random.Random(0)
NOUNS = sorted(set(re.findall(r"[a-z]{5,}", prose(0, 20))))


def verdict(text, config=CONFIG):
    words, language = Words(text), CODE if looks_like_code(text) else identify_language(text)
    removal = judge_quality(text, words, language, config) or judge_repetition(text, words, language, config)
    return removal and removal.reason.value


@given(st.lists(st.sampled_from(["a", "b", "ab", "ba", "é1", "हिन्दी"]), max_size=12), st.integers(1, 5))
def test_ngrams_are_equal_exactly_where_their_words_are(words, n):
    hashes = Words(" ".join(words)).ngrams(n).tolist()
    ngrams = [tuple(words[at : at + n]) for at in range(max(len(words) - n + 1, bool(words)))]
    assert len(set(zip(hashes, ngrams, strict=True))) == len(set(hashes)) == len(set(ngrams))


def test_words_ignore_case_punctuation_and_the_form_of_an_accent():
    assert Words("The CAFE\u0301, \ufb01ne!").hashes.tolist() == Words("the\ncafé fine").hashes.tolist()


@given(st.text(st.characters(exclude_categories=["Cs"]), min_size=1))
def test_any_text_gets_a_verdict(text):
    verdict(text * 30, CleanConfig(min_bytes=0))
    assert cut_repeated_lines(text, False, np.zeros(1, np.uint64)) == (text, "")
    assert len(band_hashes(Words(text), CONFIG)) in (0, 14)


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        (prose(1), None),
        ("\n".join(f"12/03/2021, 10:0{n}:33 - Anna: {prose(n)[:30]}" for n in range(9)), None),
        (r"Let $x_{i}^{2} = \frac{a_{i}}{b_{i}}$ and $y_{j} = \sum_{k}{z_{k}}$. " * 2 + prose(1)[:80], None),
        (
            "C'est l'été\xa0: un café\xa0! Il a dit «\xa0voilà\xa0», puis il est allé au marché\xa0; quel été\xa0!",
            None,
        ),
        (prose(1)[:100] + " If it says access denied, ask the teacher.", None),
        (
            "\n\n".join(
                f"{prose(n)[:40]}\n" * 3 + "Early in the morning!\n" + "Way hay and up she rises\n" * 3
                for n in range(5)
            ),
            None,
        ),
        (prose(1).replace("harbour", "Würde").encode().decode("cp1252").replace("quiet", "fÃ¼r"), "garbled"),
        ("Click here to go on.", "too short"),
        (prose(1).replace("e", "é").encode().decode("latin-1"), "garbled"),
        (prose(1).replace("e", "\ufffd"), "garbled"),
        ("".join(f'<row id="r" kind="noun">{word}</row>' for word in NOUNS), "markup"),
        (" ".join(str(RNG.random()) for _ in range(80)), "few letters"),
        ("@#$ %^& *** a ~~~ " * 20, "few letters"),
        (base64.encodebytes(RNG.randbytes(1500)).decode(), "gibberish"),
        (" ".join("".join(RNG.choices("qwrtzpsdfghjkaeiou", k=6)) for _ in range(200)), "gibberish"),
        ("\n".join(map(str.title, NOUNS)), "short lines"),
        (" ".join(RNG.choices(NOUNS, k=300)), "few stop words"),
        (" ".join(f"#{word}" for word in NOUNS), "hashtags or ellipses"),
        ("\n".join(prose(seed)[:70] + "..." for seed in range(9)), "hashtags or ellipses"),
        ("Lorem ipsum dolor sit amet, consectetur adipiscing elit. " + prose(1), "placeholder or error page"),
        (
            "Sorry! The page you requested is gone. Please go back to the start of this site.",
            "placeholder or error page",
        ),
        (
            "".join(f"function f{n}(a){{return a+{n}}};var b{n}=f{n}(1);" for n in range(50)),
            "minified code or data",
        ),
        (f"{prose(1, 1)}\n" * 9, "repetitive lines"),
        (f"{prose(1, 1)} " * 9, "repetitive n-grams"),
        (" ".join(f"the best {word} is cheap shoes online and" for word in NOUNS), "repetitive n-grams"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_junk_is_removed_for_its_own_reason(text, reason):
    assert verdict(text) == reason


def test_a_threshold_can_be_moved():
    assert verdict("Click here to go on.", CleanConfig(min_bytes=10)) is None
    assert verdict("\n".join(map(str.title, NOUNS[:20])), CleanConfig(max_short_lines=1)) is None


def assert_nearly_all_kept(texts):
    verdicts = Counter(map(verdict, texts))
    assert verdicts[None] >= 0.98 * len(texts) > 5, verdicts


@pytest.mark.parametrize(
    ("name", "language"),
    [
        ("cmn_hans", "zh"),
        ("cmn_hant", "zh"),
        ("jpn", "ja"),
        ("tha", "th"),
        ("hin", "hi"),
        ("heb", "he"),
        ("fin", "fi"),
    ],
)
def test_real_text_in_other_scripts_is_kept_and_identified(name, language):
    paragraphs = re.findall(r"<p>(.*?)</p>", (real_text("udhr") / f"{name}.html").read_text("utf-8"))
    whole = "\n".join(paragraphs)
    assert_nearly_all_kept(
        [whole] + ["\n".join(paragraphs[at : at + 3]) for at in range(0, len(paragraphs) - 3, 3)]
    )
    assert identify_language(whole) == language
    assert 1100 < len(Words(whole)) < 2900  # English has 1,700


def test_real_chinese_poems_are_kept():
    poems = (real_text("fortunes-zh") / "games/fortunes/song100").read_text("utf-8")
    assert_nearly_all_kept(re.sub(r"\x1b\[\d*m", "", poems).split("\n%\n")[:-1])


def test_real_verse_is_kept(real_data):
    play = (real_data / "tinyshakespeare.txt").read_text()
    passages = [play[at : at + 1000] for at in range(0, 200_000, 1000)]
    assert_nearly_all_kept(passages)
    assert not any(map(looks_like_code, passages))


def test_real_code_is_kept_without_its_file_name():
    files = [
        *sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))[::2],
        *Path(__file__).parents[2].glob("src/**/*.c"),
    ]
    texts = [file.read_text("utf-8")[:20_000] for file in files]
    assert_nearly_all_kept(texts)
    assert sum(map(looks_like_code, texts)) > 0.85 * len(texts)


def test_languages_are_named_as_people_name_them():
    assert parse_languages(["DE", "pt-BR", "zh_TW", "Hebrew", "nb"]) == ["de", "he", "no", "pt", "zh"]
    with pytest.raises(UserError, match=r"'germn'.* Did you mean german"):
        parse_languages(["germn"])


@pytest.mark.parametrize("similarity", [0.5, 0.7, 0.85])
def test_minhash_finds_a_pair_as_often_as_theory_says(similarity):
    shared = round(400 * similarity)
    found = 0
    for pair in range(300):
        words = [f"w{pair}x{number}" for number in range(404)]
        first, second = (" ".join(words[: (400 + shared) // 2 + 4]), " ".join(words[(400 - shared) // 2 :]))
        found += (band_hashes(Words(first), CONFIG) == band_hashes(Words(second), CONFIG)).any()
    assert found / 300 == pytest.approx(1 - (1 - similarity**8) ** 14, abs=0.06)


MENU = "Home\nNews and weather\nContact us"
NOTICE = "This article is for private use only, and may not be copied without the written consent of the publisher."


def test_repeated_lines_are_cut_at_the_edges_and_in_long_runs():
    lines = [prose(seed, 1) for seed in range(9)]
    inner = ["Examples", "    " + NOTICE, "x = compute(y)", f"Answer: {NOTICE}"]
    repeated = line_hashes("\n".join([MENU, NOTICE, *inner]), False)
    body = [
        "A title",
        *lines[:4],
        inner[0],
        lines[4],
        *inner[1:],
        lines[5],
        f"```\n{NOTICE}\n```",
        *lines[6:],
    ]
    text = "\n\n".join([body[0], MENU, *body[1:4], NOTICE, *body[4:], MENU])
    assert cut_repeated_lines(text, False, repeated) == ("\n\n".join(body), f"{MENU}\n\n{NOTICE}\n\n{MENU}")


@pytest.mark.parametrize(
    ("first", "header", "program"),
    [
        (
            "#!/bin/python\n",
            "# Copyright {}\n#\n# " + NOTICE + "\n\n",
            "# What it does.\nimport os\nimport sys\n",
        ),
        ("", "/*\n * Copyright {}\n * " + NOTICE + "\n */\n", "/* What it does. */\n#include <stdio.h>\n"),
        ("", "// Copyright {}\n// " + NOTICE + "\n\n", "package main\n"),
    ],
)
def test_code_loses_its_whole_licence_header_and_nothing_else(first, header, program):
    repeated = line_hashes(header.format(1999) + program.partition("\n")[2], False)
    assert cut_repeated_lines(first + header.format(2024) + program, True, repeated)[0] == first + program


def test_a_leak_is_found_in_any_case_and_wrapping(tmp_path):
    held_out = prose(1).split()
    question = "Which river flows through the old town of Prague today?"
    chinese = "".join(map(chr, random.Random(0).choices(range(0x4E00, 0x9000), k=300)))
    documents = {"long": " ".join(held_out), "question": question, "tiny": "It was the end.", "zh": chinese}
    write_index(documents.items(), 20, tmp_path / "index")
    index = HeldOutIndex(tmp_path / "index", 20)

    def found(passage):
        before, after = "Zebras graze.", f"Yaks sleep. {prose(2)}"
        overlap = index.find(Words(text := f"{before}\n{passage}\n{after}"))
        assert overlap is None or overlap.split(text) == (f"{before}\n{after}", passage)
        return overlap and overlap.source

    assert found("\n".join(held_out[30:50]).upper()) == "long"
    assert found(" ".join(held_out[30:49])) is None
    assert found(question) == "question" and found(question.replace("today", "")) is None
    assert found("It was the end.") is None and index.find(Words("it was the end")).source == "tiny"
    assert found(chinese[101:171]) == "zh" and found(chinese[101:121]) is None


@pytest.mark.parametrize(
    ("text", "masked"),
    [
        ("Ask first.last+x@mail.example.org.", "Ask <EMAIL>."),
        ("jürgen.müller@münchen.de", "<EMAIL>"),
        ("import hf_hub_download_with_retries_and_cache; logo@2x.png git@github.com:a/b", None),
        ("写信给me@example.cn吧", "写信给<EMAIL>吧"),
        (
            "at 203.0.113.7:80, 10.0.0.1. Or 2001:db8::8a2e:7334",
            "at <IP_ADDRESS>:80, <IP_ADDRESS>. Or <IP_ADDRESS>",
        ),
        ("AKIA" + "Q7" * 8 + " ghp_" + "a1" * 18 + " sk-" + "Ab3" * 12, "<KEY> <KEY> <KEY>"),
        ('api_key = "' + "f00d" * 8 + '"', 'api_key = "<KEY>"'),
        ("Authorization: Bearer " + "ab1" * 9, "Authorization: Bearer <KEY>"),
        ("a\n-----BEGIN RSA PRIVATE KEY-----\nMIIB\nAAAA\n-----END RSA PRIVATE KEY-----\nb", "a\n<KEY>\nb"),
        ("version 1.2.3.4, 1.2.3.4.5, 127.0.0.1, 255.255.255.0, 999.1.1.1 at 12:30:45", None),
        ("@cache a @ b.T x[1000::2] token = read_next_token_v2(stream) sk-learn-is-a-library-for-this", None),
    ],
)
def test_masking(text, masked):
    counts = Counter()
    assert mask(text, ["email", "ip", "key"], counts) == (masked or text)
    assert counts.total() == (masked or "").count("<")
    assert mask(text, [], counts) == text
