import matplotlib.image

import kilnlm


def test_a_long_log_keeps_its_one_spike_in_a_small_page(run_with_logs, drawing):
    run = run_with_logs(lambda step: {"grad_norm": 1000 if step == 31_234 else 1}, steps=50_000)
    assert kilnlm.report(run).stat().st_size < 300_000
    panel = matplotlib.image.imread(run / "report.png")[455:600, :500, :3]
    is_orange = panel[..., 0] - panel[..., 2] > 0.05
    assert is_orange.any(axis=1).all()
