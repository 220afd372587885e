import subprocess
import sys

import pytest
from running import write_corpus

import kilnlm

# In a process of its own, as a script's heap is not set up as the command line's is.
SCRIPT = """
import sys, torch
import kilnlm
from kilnlm.runtime.devices import peak_memory
for tokens in (10_000, 100_000):
    kilnlm.evaluate(sys.argv[1], data=sys.argv[2], **{"eval.max_tokens": tokens, "train.micro_batch_size": 2})
    print(peak_memory(torch.device("cpu")))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it concerns glibc's heap")
def test_memory_does_not_grow_with_the_validation_set(tiny, tmp_path):
    run = kilnlm.train(tiny | {"model.vocab_size": 4096, "train.seq_len": 256, "train.steps": 1})
    text = write_corpus(tmp_path / "long.jsonl", documents=1500)
    done = subprocess.run([sys.executable, "-c", SCRIPT, run.out, text], capture_output=True, check=True)
    short_bytes, long_bytes = map(int, done.stdout.split())
    assert long_bytes - short_bytes < 100e6  # all the logits together are 1.6 GB
