import pytest

from kilnlm.runtime.system import host


@pytest.fixture
def system_files(monkeypatch):
    files = {}
    monkeypatch.setattr(host, "_read_system_file", lambda path: files.get(path, ""))
    return files
