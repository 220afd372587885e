"""The source stays easy to find one's way in."""

import re
from collections import Counter
from pathlib import Path

ROOT = Path(__file__).parents[1]
SOURCE = ROOT / "src/kilnlm"
MODULES = [path for path in SOURCE.rglob("*.py") if not path.name.startswith("__")]


def test_no_folder_holds_much_over_a_dozen_modules():
    assert {
        folder for folder, count in Counter(path.parent for path in MODULES).items() if count > 13
    } == set()


def test_no_two_modules_share_a_name():
    assert [name for name, count in Counter(path.name for path in MODULES).items() if count > 1] == []


def test_the_files_that_the_architecture_page_names_exist():
    named = re.findall(r"`([\w/]+/\w+\.(?:py|yaml))`", (ROOT / "docs/architecture.md").read_text("utf-8"))
    assert len(named) > 20
    assert [name for name in named if not (SOURCE / name).exists() and not (ROOT / name).exists()] == []
