"""Two minutes of training on the running Python's own standard library, then some samples. Nothing is downloaded."""

import sys
import sysconfig
from pathlib import Path

import kilnlm

OUT = Path("runs/demo")
BUDGET = sys.argv[1] if len(sys.argv) > 1 else "2m"

run = kilnlm.train(data=f"{sysconfig.get_path('stdlib')}/*.py", budget=BUDGET, out=OUT)
for prompt in ("def read_", "class Parser", "    raise ValueError("):
    print(f"\n{'-' * 60}\n{kilnlm.generate(run.model, prompt, max_new_tokens=80, temperature=0.6)}")
print(f"\nOpen {run.out / 'report.html'} for the curves. Delete {run.out} to train again.")
