"""Throughput on CUDA: python benchmarks/gpu.py"""

import shutil
import sys
from pathlib import Path
from statistics import median

import torch
from common import main, random_ids, train

CASES = {
    "apex-350m, compiled (aim: 45% MFU on an H100)": {"train.compile": True},
    "apex-350m, not compiled": {"train.compile": False},
    "apex-350m, compiled, Muon": {"train.compile": True, "optim.name": "muon"},
}


def throughput(folder: Path) -> None:
    keys = random_ids(folder / "ids.bin", 50304, 10**7) | {"tokenizer": None, "out": folder / "run"}
    keys |= {"train.steps": 30, "optim.warmup_steps": 5, "log.every": 5}
    print(f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}, torch {torch.__version__}")
    for name, changed in CASES.items():
        log = train(keys | changed, "apex-350m")["log"][2:]
        mfu = f", {median(row['mfu'] for row in log):.1%} MFU" if "mfu" in log[0] else ""
        speed = median(row["tokens_per_second"] for row in log)
        print(f"  {name}: {speed:,.0f} tokens/s{mfu}, {log[-1]['memory_bytes'] / 1e9:.1f} GB")
        shutil.rmtree(folder / "run")


if __name__ == "__main__":
    if not torch.cuda.is_available():
        sys.exit("This needs a CUDA device.")
    main({"throughput": throughput})
