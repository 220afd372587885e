import json
import random

from running import events, losses

import kilnlm


def test_harder_data_is_not_rolled_back_though_the_model_forgets_the_easier(tiny, tmp_path):
    rng = random.Random(0)
    easy = ["the cat sees the hill. " * 20 + str(number) for number in range(40)]
    hard = ["".join(rng.choices("the cat sees hill.", k=460)) for _ in range(20)]
    (tmp_path / "both.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in easy + hard))
    keys = {
        "data.stream": True,
        "data.shuffle_window": 200,
        "data.val_fraction": 0,
        "optim.schedule": "constant",
    }
    run = kilnlm.train(tiny | keys | {"data": str(tmp_path / "both.jsonl"), "train.steps": 135})
    assert min(losses(run.out)[-20:]) > min(losses(run.out)) + 2
    assert not events(run.out, "rollback")
    assert 'class="warning"' not in (run.out / "report.html").read_text()
