import pytest

from kilnlm.runtime.errors import UserError, require


def test_a_missing_extra_gets_the_command_that_installs_it():
    with pytest.raises(UserError, match=r"Plotting needs .* pip install absent-package$"):
        require("absent_package.plots", "Plotting")


def test_a_broken_extra_is_not_called_missing(tmp_path, monkeypatch):
    (tmp_path / "broken_package.py").write_text("import absent_package\n")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(ModuleNotFoundError, match="absent_package"):
        require("broken_package", "Plotting")
