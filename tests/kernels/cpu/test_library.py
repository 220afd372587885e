import pytest
import torch

from kilnlm.kernels.cpu import library

pytestmark = pytest.mark.usefixtures("c_kernels")
load_afresh = library._load.__wrapped__


def test_the_kernels_build_from_source_and_are_cached(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert load_afresh().cross_entropy
    monkeypatch.setenv("PATH", str(tmp_path))  # no compiler is found now
    assert load_afresh().cross_entropy
    assert len(list(tmp_path.glob("*/*.so"))) == 1
    assert not capsys.readouterr().err


@pytest.mark.parametrize("compiler", ["no-such-compiler", "cc -include no-such-header.h"])
def test_a_build_that_fails_names_its_cause_and_leaves_the_plain_path(compiler, monkeypatch, capsys):
    monkeypatch.setenv("CC", compiler)
    assert load_afresh().is_failure
    said = capsys.readouterr().err
    assert compiler.split()[-1] in said and "Command" not in said and "KILNLM_KERNELS=0" in said


def test_the_kernels_can_be_turned_off(monkeypatch, capsys):
    monkeypatch.setenv("KILNLM_KERNELS", "0")
    assert not load_afresh().is_failure
    assert not capsys.readouterr().err


def test_only_float32_on_the_cpu_is_supported():
    x = torch.ones(2)
    assert library.is_supported(x, torch.nn.Parameter(x), None)
    assert not library.is_supported(x, x.double())
    assert not library.is_supported(x.to("meta"))
    with torch.autocast("cpu", torch.bfloat16):
        assert not library.is_supported(x)
