import json
import shutil
from itertools import product

import matplotlib.image
import numpy as np
import pytest

import kilnlm
from kilnlm import UserError
from kilnlm.cli.main import run
from kilnlm.experiments import scaling_law
from kilnlm.experiments.scaling_law import Law
from kilnlm.experiments.scaling_points import read_points

LAW = Law(1.7, 400, 0.34, 1500, 0.38)
GRID = list(product((1e6, 3e6, 1e7, 3e7), (1e8, 3e8, 1e9, 3e9)))


@pytest.fixture(autouse=True)
def _few_resamples(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(scaling_law, "_RESAMPLES", 40)


@pytest.fixture
def no_plot(monkeypatch):
    monkeypatch.setattr("kilnlm.api.research.fit_scaling.draw_fit", lambda *_: b"Software\0kilnlm")


def table(path, grid=GRID, noise=0.0, seed=0):
    factors = np.exp(np.random.default_rng(seed).normal(0, noise, len(grid)))
    lines = [
        f"{n:.0f},{d:.0f},{LAW.loss(n, d) * factor}" for (n, d), factor in zip(grid, factors, strict=True)
    ]
    path.write_text("\n".join(["parameters,tokens,loss", *lines]) + "\n")
    return path


def test_it_gives_the_published_fit_of_chinchillas_runs(real_data, no_plot):
    law = kilnlm.scaling(real_data / "chinchilla.csv", compute="5.76e23")
    assert [law[key] for key in ("E", "alpha", "beta")] == pytest.approx([1.817, 0.348, 0.366], abs=0.002)
    assert 15 < law["optimal"]["tokens"] / law["optimal"]["parameters"] < 25


@pytest.mark.filterwarnings("error")
def test_points_that_do_not_follow_the_size_give_no_best_size(tmp_path):
    lines = [f"{n:.0f},{d:.0f},{LAW.loss(1e9, d) * (1 + n / 1e10)}" for n, d in GRID]
    (tmp_path / "flat.csv").write_text("\n".join(["parameters,tokens,loss", *lines]))
    law = kilnlm.scaling("flat.csv", compute=1e18)
    assert "optimal" not in law and "how the loss follows the parameters, so" in law["warnings"][0]


def test_a_prediction_from_points_without_a_floor_is_doubted(tmp_path, no_plot):
    lines = [f"{n:.0f},{d:.0f},{LAW.loss(n, d) - 1.8}" for n, d in GRID]
    (tmp_path / "steep.csv").write_text("\n".join(["parameters,tokens,loss", *lines]))
    (warning,) = kilnlm.scaling("steep.csv", parameters=6e7, tokens=6e9)["warnings"]
    assert "no floor" in warning


def test_it_finds_a_known_law_its_best_size_and_plots_it(tmp_path, capsys):
    words = ["scaling", str(table(tmp_path / "points.csv")), "--parameters", "100M", "--tokens", "5B"]
    assert run([*words, "--json"]) == 0
    law = json.loads(capsys.readouterr().out)
    assert [law[key] for key in Law._fields] == pytest.approx(LAW, rel=1e-3)
    assert law["predicted"] == pytest.approx(LAW.loss(1e8, 5e9), rel=1e-4) and law["warnings"] == []
    sizes = np.geomspace(1e6, 1e10, 10_000)
    assert law["optimal"]["parameters"] == pytest.approx(
        sizes[LAW.loss(sizes, 5e17 / sizes).argmin()], rel=0.01
    )
    picture = matplotlib.image.imread(tmp_path / "scaling.png")
    assert (picture[..., 0] - picture[..., 2] > 0.5).sum() > 500
    assert run(words) == 0 and f"loss {law['predicted']:.4f}" in capsys.readouterr().out


def test_a_diverged_run_hardly_moves_the_fit(tmp_path, no_plot):
    path = table(tmp_path / "points.csv")
    path.write_text(path.read_text() + "5000000,500000000,7.0\n")
    law = kilnlm.scaling(path, parameters=1e8, tokens=5e9)
    assert (
        law["predicted"] == pytest.approx(LAW.loss(1e8, 5e9), rel=0.003)
        and "misses the points" in law["warnings"][0]
    )


def test_the_interval_mostly_holds_the_truth_and_widens_with_distance(tmp_path, no_plot):
    held = 0
    for seed in range(6):
        points = np.array(read_points([table(tmp_path / "points.csv", noise=0.005, seed=seed)]).points)
        fit = scaling_law.fit_law(*points.T)
        (_, low, high), (_, far_low, far_high) = fit.predict(1e8, 1e10), fit.predict(1e10, 1e12)
        held += low < LAW.loss(1e8, 1e10) < high
        assert 0.01 < high - low < min(0.4, far_high - far_low)
    assert held >= 5


@pytest.mark.parametrize(
    ("grid", "target", "warning"),
    [
        (GRID, {"parameters": "1B", "tokens": "20B"}, "222 times the compute"),
        (GRID, {"parameters": "1B", "tokens": "100M"}, "33.3 times the parameters"),
        (GRID, {"compute": 1e24}, "The best size is a far extrapolation"),
        ([(n, 20 * n) for n in np.geomspace(1e6, 1e8, 7)], {}, "same tokens per parameter"),
    ],
)
def test_warnings(tmp_path, no_plot, grid, target, warning):
    assert warning in kilnlm.scaling(table(tmp_path / "points.csv", grid), **target)["warnings"][0]


@pytest.mark.parametrize(
    "grid", [[], GRID[::3][:5] * 3, GRID[:8]], ids=["none", "five, with seeds", "two sizes"]
)
def test_too_few_points_are_refused(tmp_path, grid):
    with pytest.raises(UserError, match="too few points"):
        kilnlm.scaling(table(tmp_path / "points.csv", grid))


@pytest.mark.parametrize(
    "content",
    [
        b"\xef\xbb\xbfParameters, Tokens, Loss\r\n1.5M, 2e9, 2.125\r\n\r\n",
        "name\tloss\ttokens\tparameters\nrun\t2.125\t2B\t1500000\n".encode("utf-16"),
        b"My runs;;\nparameters;tokens;loss\n1,5E+06;2000000000;2,125\n;;\n",
        b'parameters,tokens,loss\n"1,500,000","2,000,000,000",2.125',
    ],
)
def test_a_table_as_people_save_it(tmp_path, content):
    (tmp_path / "points.csv").write_bytes(content)
    assert read_points([tmp_path / "points.csv"]).points == [(1.5e6, 2e9, 2.125)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "needs one column each"),
        ("N,D,loss\n1,2,3", "and has 'n, d, loss'"),
        ("parameters,tokens,loss\n1e6,1e9,nan", "line 2: loss is 'nan'"),
        ("parameters,tokens,loss\n1e6,1e9,3\n1.3,1e9,3", "line 3: parameters is '1.3'. Give the whole count"),
        ("parameters,tokens,loss\n1e6,1e9,3\n1e6,1e9,3\n1e6,1e9,2,5", "line 4 has 4 cells"),
    ],
)
def test_a_bad_table_is_refused_by_its_line(tmp_path, text, message):
    (tmp_path / "points.csv").write_text(text)
    with pytest.raises(UserError, match=message):
        kilnlm.scaling(tmp_path / "points.csv")


def test_runs_give_their_exported_models_figures(trained, tmp_path):
    for name in ("finished", "unfinished"):
        shutil.copytree(trained, tmp_path / "runs" / name)
    (tmp_path / "runs/unfinished/events.jsonl").write_text("")
    results = json.loads((trained / "results.json").read_text())
    found = read_points([tmp_path / "runs", tmp_path / "runs/finished"])
    assert found.points == [(results["parameters"], results["tokens"], results["metrics"]["val_loss"])]
    assert "1 run(s) have not finished" in found.warnings[0]


def test_another_programs_picture_is_left_alone(tmp_path, no_plot):
    (tmp_path / "scaling.png").write_bytes(b"theirs")
    law = kilnlm.scaling(table(tmp_path / "points.csv"))
    assert law["plot"] is None and (tmp_path / "scaling.png").read_bytes() == b"theirs"
