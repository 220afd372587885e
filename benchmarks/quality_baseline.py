"""The baseline of `quality.py`: transformers' Llama, fused AdamW and a cosine schedule. No code of kilnlm's takes part.

Its losses do not depend on the machine, so they are kept in `baseline_losses.jsonl`, by the case's data, shape,
length, batch size, rate and beta2. Delete that file after any other change here.
"""

import hashlib
import json
import math
import time
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from statistics import fmean
from typing import Any

from quality_cases import CASES, SEQ_LEN, Case, documents_of

LOSSES = Path(__file__).with_name("baseline_losses.jsonl")
CURVE_SEQUENCES = 48
CURVE_POINTS = 12
UNTIMED_STEPS = 5  # they hold the compilation


def sequences_of(case: Case, files: dict[str, str], part: str) -> Any:
    """[sequences, SEQ_LEN + 1], with EOS after each document."""
    import torch
    from tokenizers import Tokenizer

    encoded = Tokenizer.from_file(str(files["tokenizer"])).encode_batch_fast(documents_of(Path(files[part])))
    ids = torch.tensor([one for text in encoded for one in (*text.ids, case.eos)])
    return ids.unfold(0, SEQ_LEN + 1, SEQ_LEN)[:: case.scored_every if part == "val" else 1]


def mean_loss(model: Any, sequences: Any) -> Any:
    import torch

    logits = model(sequences[:, :-1], use_cache=False).logits
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1), sequences[:, 1:].flatten())


def validation_loss(model: Any, sequences: Any) -> float:
    import torch

    with torch.no_grad():
        return sum(mean_loss(model, some).item() * len(some) for some in sequences.split(4)) / len(sequences)


def step_count(case: Case) -> int:
    return case.tokens // SEQ_LEN // case.batch_size


def training_steps(case: Case, sequences: Any, seed: int, compiled: bool) -> Iterator[tuple[Any, float]]:
    """After each step, the model and the step's seconds."""
    import torch
    import transformers

    torch.manual_seed(seed)
    model, steps = transformers.LlamaForCausalLM(transformers.LlamaConfig(**case.shape)), step_count(case)
    groups = [
        {"params": [p for p in model.parameters() if p.ndim == ndim], "weight_decay": decay}
        for ndim, decay in ((2, 0.1), (1, 0))
    ]
    optimizer = torch.optim.AdamW(groups, case.lr, betas=(0.9, case.beta2), fused=True)
    schedule = transformers.get_cosine_schedule_with_warmup(optimizer, steps // 10, steps)
    epochs = math.ceil(steps * case.batch_size / len(sequences))
    order = torch.cat([torch.randperm(len(sequences)) for _ in range(epochs)])
    loss_of = torch.compile(mean_loss) if compiled else mean_loss
    for chosen in order[: steps * case.batch_size].split(case.batch_size):
        began = time.perf_counter()
        loss_of(model, sequences[chosen]).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        yield model, time.perf_counter() - began


def baseline_seconds(
    name: str, files: dict[str, str], compiled: bool, timed_seconds: float
) -> dict[str, float]:
    """The whole run's, from as many of its steps as fill `timed_seconds`. Every step does the same work."""
    case, times = CASES[name], []
    steps = training_steps(case, sequences_of(case, files, "data"), 0, compiled)
    for _, seconds in islice(steps, UNTIMED_STEPS, None):
        times.append(seconds)
        if sum(times) >= timed_seconds:
            break
    return {"seconds": fmean(times) * step_count(case)}


def baseline_loss(name: str, files: dict[str, str], seed: int) -> dict[str, Any]:
    """The final validation loss, and the curve on a sample of the validation text."""
    case = CASES[name]
    sequences, validation = sequences_of(case, files, "data"), sequences_of(case, files, "val")
    inputs = repr((case.shape, case.tokens, case.batch_size, case.lr, case.beta2)).encode()
    digest = hashlib.sha256(inputs + sequences.numpy().tobytes() + validation.numpy().tobytes())
    key = {"case": name, "seed": seed, "inputs": digest.hexdigest()[:12]}
    LOSSES.touch()
    for row in map(json.loads, LOSSES.read_text().splitlines()):
        if key.items() <= row.items():
            return row

    sample = validation[[index * len(validation) // CURVE_SEQUENCES for index in range(CURVE_SEQUENCES)]]
    marks = {step_count(case) * (point + 1) // CURVE_POINTS for point in range(CURVE_POINTS)}
    curve = []
    for step, (model, _) in enumerate(training_steps(case, sequences, seed, compiled=False), 1):
        if step in marks:
            curve.append(round(validation_loss(model, sample), 3))
    row = key | {"loss": round(validation_loss(model, validation), 4), "curve": curve}
    with LOSSES.open("a") as file:
        print(json.dumps(row), file=file)
    return row
