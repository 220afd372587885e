"""Install exactly the lower bounds that pyproject.toml declares, and run `main_job.py` on them.

The core goes first, so that the job also shows that it needs no extra. On Linux, torch comes with about 5 GB of CUDA.
"""

import argparse
import re
import subprocess
import sys
import tempfile
import tomllib
import venv
from pathlib import Path

ROOT = Path(__file__).parents[1]
_NOT_FOR_USERS = ("all", "dev")
_REQUIREMENT = re.compile(r"(?P<name>[\w.-]+)>=(?P<bound>[\d.]+)(,<[\d.]+)?(?P<marker>;.+)?")


def pin(requirement: str) -> str:
    """`name>=1.2,<2; marker` as `name==1.2; marker`."""
    parts = _REQUIREMENT.fullmatch(requirement)
    if parts is None:
        raise ValueError(f"{requirement} has no lower bound that can be read. Write it as name>=version.")
    return f"{parts['name']}=={parts['bound']}{parts['marker'] or ''}"


def lower_bounds() -> tuple[list[str], list[str]]:
    """The pins of the core, and those of the extras."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    extras = [
        requirement
        for name, requirements in project["optional-dependencies"].items()
        if name not in _NOT_FOR_USERS
        for requirement in requirements
    ]
    return [pin(requirement) for requirement in project["dependencies"]], [pin(extra) for extra in extras]


def check(environment: Path) -> None:
    python = environment / "bin" / "python"
    install = [python, "-m", "pip", "install", "--quiet", "--disable-pip-version-check", "--no-compile"]
    job = [python, "-E", ROOT / "scripts" / "main_job.py"]  # -E: no PYTHONPATH
    core, extras = lower_bounds()
    venv.create(environment, with_pip=True)

    print("Installing", *core, sep="\n  ", flush=True)
    subprocess.run([*install, ROOT, *core], check=True)
    subprocess.run([*job, "core"], check=True)

    print("Installing", *extras, sep="\n  ", flush=True)
    subprocess.run([*install, *core, *extras, "pytest"], check=True)  # the mock Hub uses pytest's patching
    subprocess.run([*job, "extras"], check=True)
    print("The main job runs on every lower bound.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="make the environment here, and keep it")
    keep = parser.parse_args().keep
    with tempfile.TemporaryDirectory(prefix="kilnlm-lower-bounds-") as scratch:
        try:
            check(keep or Path(scratch))
        except subprocess.CalledProcessError:
            sys.exit("A lower bound is not true. Raise it in pyproject.toml, or fix the code.")
