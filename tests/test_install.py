"""The package as a user gets it, and the README's commands."""

import os
import re
import runpy
import shlex
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from chats import conversations, write_records
from running import options, write_corpus

from kilnlm.cli.main import run

ROOT = Path(__file__).parents[1]


def data_files(package):
    """All but Python code: the C kernels, the recipes, the report's template."""
    files = (file for file in package.rglob("*") if file.is_file() and "__pycache__" not in file.parts)
    return {file.relative_to(package) for file in files if file.suffix != ".py"}


@pytest.mark.parametrize("route", ["wheel", "git"])
def test_an_installed_copy_runs_the_main_job_outside_the_checkout(route, tiny, tmp_path):
    def succeed(*words, **more):
        done = subprocess.run(list(map(str, words)), cwd=tmp_path, capture_output=True, text=True, **more)
        assert done.returncode == 0, done.stderr
        return done.stdout

    if route == "wheel":
        succeed(sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, ROOT)
        (source,) = tmp_path.glob("*.whl")
    elif not (ROOT / ".git").exists():
        pytest.skip("this is not a git checkout")
    else:
        source = f"git+{ROOT.as_uri()}"
    site = tmp_path / "site"
    succeed(
        sys.executable,
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--no-build-isolation",
        "--no-index",
        "--target",
        site,
        source,
    )
    env = os.environ | {"PYTHONPATH": str(site)}
    assert succeed(sys.executable, "-c", "import kilnlm; print(kilnlm.__file__)", env=env).startswith(
        str(site)
    )
    shipped = data_files(site / "kilnlm")
    assert shipped == data_files(ROOT / "src/kilnlm")
    assert {".c", ".h", ".jinja", ".yaml", ".typed"} <= {file.suffix for file in shipped}
    assert "nanomind" in succeed(site / "bin/kilnlm", "recipes", env=env)
    succeed(site / "bin/kilnlm", "train", *options(tiny), env=env)
    assert succeed(site / "bin/kilnlm", "generate", tiny["out"], "--prompt", "the", env=env).startswith("the")


def test_every_dependency_has_a_lower_bound_that_the_script_installs():
    script = runpy.run_path(str(ROOT / "scripts/lower_bounds.py"))
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    extras = {name: wanted for name, wanted in project["optional-dependencies"].items() if name != "dev"}
    core_pins, extra_pins = script["lower_bounds"]()
    assert len(core_pins) == len(project["dependencies"])
    assert len(extra_pins) == sum(map(len, extras.values())) - len(extras["all"])
    assert script["pin"]("a-b>=0.3,<1; os_name != 'nt'") == "a-b==0.3; os_name != 'nt'"
    with pytest.raises(ValueError, match="no lower bound"):
        script["pin"]("unbounded")


def test_the_commands_of_the_readme(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("my-notes").mkdir()
    write_corpus("my-notes/notes.jsonl", documents=40)  # so few that the run ends long before its budget
    write_records(Path("chats.jsonl"), conversations(20))
    lines = re.findall(
        r"^kilnlm (.*)", "".join((ROOT / "README.md").read_text("utf-8").split("```")[1::2]), re.MULTILINE
    )
    assert len(lines) >= 5
    for line in lines:
        assert run(shlex.split(line, comments=True)) == 0, line


def test_links_between_the_docs_lead_somewhere():
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text("utf-8")):
            assert (page.parent / target).exists(), f"{page.name}: {target}"


def test_the_demo(tmp_path):
    done = subprocess.run(
        [sys.executable, ROOT / "examples/demo.py", "30s"], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert "\nclass Parser" in done.stdout and (tmp_path / "runs/demo/report.html").exists()
