import io
from dataclasses import replace
from pathlib import PurePath

import matplotlib.colors
import matplotlib.image
import numpy as np
import pytest
from running import write_corpus

import kilnlm
from kilnlm.reporting import curves
from kilnlm.reporting.history import read_history
from kilnlm.reporting.run_comparison import comparison_warnings, folder_names, name_runs
from kilnlm.runs.folder import RunFolder


@pytest.fixture
def history(tiny, tmp_path):
    def make(name, keys=()):
        run = kilnlm.train(tiny | {"train.steps": 1, "out": str(tmp_path / name)} | dict(keys))
        return read_history(RunFolder(run.out), name)

    return make


def test_runs_are_named_by_the_keys_that_were_given_and_differ(history, tmp_path):
    runs = [
        history("a", {"seed": 1}),
        history("b", {"model.hidden_size": 64, "log.every": 5}),
        history("c", {"seed": 1}),
    ]
    assert name_runs(runs) == [
        "hidden_size=32 seed=1 (a)",
        "hidden_size=64 seed=0",
        "hidden_size=32 seed=1 (c)",
    ]
    assert name_runs(runs[::2]) == ["a", "c"]
    assert "<td>hidden_size=64 seed=0</td>" in kilnlm.report(tmp_path, to=tmp_path / "all.html").read_text()


def test_long_paths_keep_what_tells_them_apart():
    assert folder_names([PurePath(path) for path in ("/x/a/run", "/x/b/run", "/x/b/other")]) == [
        "a/run",
        "b/run",
        "other",
    ]
    names = folder_names([PurePath(f"/x/{'long-' * 20}{number}") for number in range(2)])
    assert [(len(name), name[-1]) for name in names] == [(40, "0"), (40, "1")]


def test_other_validation_text_or_tokenizers_are_warned_of(history, corpus, tmp_path):
    other, copy = write_corpus(tmp_path / "other.jsonl", seed=1), write_corpus(tmp_path / "copy.jsonl")
    base, with_val = history("base"), history("val", {"val": str(other)})

    def warned(one, keys):
        said = " ".join(comparison_warnings([one, history(str(len(list(tmp_path.iterdir()))), keys)]))
        return [what for what in ("text", "samples", "tokenizers") if f"different {what}" in said]

    assert warned(base, {"data": str(copy), "seed": 3}) == []
    assert warned(base, {"data": str(other)}) == ["text"]
    assert warned(base, {"data.val_fraction": 0.2}) == ["text"]
    assert warned(base, {"tokenizer": "bpe:300"}) == ["tokenizers"]
    assert warned(base, {"tokenizer": "bpe:300", "data": str(other)}) == ["text", "tokenizers"]
    assert (
        warned(with_val, {"val": str(other), "data": str(write_corpus(tmp_path / "third.jsonl", seed=2))})
        == []
    )
    assert warned(with_val, {"val": str(other), "eval.max_tokens": 64}) == ["samples"]
    assert "different text" in kilnlm.report(base.path, with_val.path, to=tmp_path / "page.html").read_text()


def test_twelve_runs_have_a_colour_each_and_a_legend_below_the_panels(trained):
    one = read_history(RunFolder(trained), "")
    runs = [
        replace(one, name=f"{'long/' * 30}{n}", series={"loss": np.array([[0, n], [9, n]], float)})
        for n in range(12)
    ]
    picture = matplotlib.image.imread(io.BytesIO(curves.draw_curves(runs)))[..., :3]
    first_panel, below = picture[:392, :513], picture[784:]
    colours = {curves.line_style(number)[0] for number in range(12)}
    for colour in map(matplotlib.colors.to_rgb, colours):
        in_panel, in_legend = (np.isclose(part, colour, atol=0.02).all(-1) for part in (first_panel, below))
        assert in_panel.sum(1).max() > 350 and in_legend.sum() > 30
    assert len(colours) == 12 and len(set(map(curves.line_style, range(36)))) == 36
    assert (below[:, :3] == 1).all() and (below[:, -3:] == 1).all()
