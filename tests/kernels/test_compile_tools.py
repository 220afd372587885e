import pytest
import torch

from kilnlm.kernels import missing_compile_tool


@pytest.mark.parametrize(
    ("lacking", "advice"),
    [
        (None, None),
        ("capability", "this one has 6.1"),
        ("triton", "Triton is missing"),
        ("gcc", "apt install gcc"),
        ("named compiler", "CC=no-such-cc"),
        ("Python.h", "-dev"),
    ],
)
def test_what_is_missing_is_named_with_its_fix(tmp_path, monkeypatch, lacking, advice):
    for name in {"gcc", "Python.h"} - {lacking}:
        (tmp_path / name).touch(mode=0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CC", raising=False)
    if lacking == "named compiler":
        monkeypatch.setenv("CC", "no-such-cc")
    monkeypatch.setattr("sysconfig.get_path", lambda *_: str(tmp_path))
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None if name == lacking else name)
    monkeypatch.setattr(
        torch.cuda, "get_device_capability", lambda _: (6, 1) if lacking == "capability" else (7, 5)
    )
    missing = missing_compile_tool(torch.device("cuda"))
    assert missing is None if advice is None else advice in missing
