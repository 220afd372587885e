"""One rank of `running.in_ranks`."""

import json
import os
import sys
from contextlib import suppress
from pathlib import Path

import kilnlm
import kilnlm.reporting.page

kilnlm.reporting.page.draw_curves = lambda histories: b""
folder = Path(sys.argv[1])
for number, keys in enumerate(json.loads((folder / "jobs.json").read_text())):
    (mailbox := folder / str(number)).mkdir(exist_ok=True)
    os.environ["KILNLM_LAUNCH"] = str(mailbox)
    with suppress(kilnlm.Stopped):
        kilnlm.train(keys)
