"""The source stays easy to find one's way in."""

import ast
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


def destructive_calls(path):
    """`Path.replace` is told from `str.replace` by having one argument."""
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
            name, owner = node.func.attr, getattr(node.func.value, "id", None)
            moves_a_path = name == "replace" and len(node.args) == 1 and not node.keywords
            if (
                name in ("unlink", "rmdir", "rmtree", "rename")
                or moves_a_path
                or (owner in ("os", "shutil") and name in ("remove", "replace", "move", "truncate"))
            ):
                yield f"{path.relative_to(SOURCE)}: {name}"


def test_one_module_deletes_and_renames():
    assert {call.partition(":")[0] for path in MODULES for call in destructive_calls(path)} == {
        "runtime/files.py"
    }


def test_one_package_tells_the_systems_apart():
    differences = re.compile(r"sys\.platform|os\.name\b|platform\.system\(\) *[!=]=|shlex\.(quote|join)")
    assert {path.parent for path in MODULES if differences.search(path.read_text("utf-8"))} == {
        SOURCE / "runtime/system"
    }
