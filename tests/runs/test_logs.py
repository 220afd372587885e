import math

from running import rows

from kilnlm.runs.logs import JsonLines


def test_what_is_not_finite_is_null_and_a_truncated_line_is_dropped(tmp_path):
    log = JsonLines(tmp_path / "samples.jsonl")
    assert log.last() == {}
    for step, loss in enumerate([1.5, math.nan, math.inf]):
        log.append({"step": step, "loss": loss})
    with log.path.open("a") as file:
        file.write('{"step": 3, "lo')
    assert log.last() == {"step": 2, "loss": None}
    log.keep(lambda row: row["step"] != 2)
    log.append({"step": 4})
    assert rows(log.path) == [{"step": 0, "loss": 1.5}, {"step": 1, "loss": None}, {"step": 4}]
