"""What has gone wrong in a run, in plain words."""

from collections import Counter

import numpy as np

from kilnlm.reporting.history import History
from kilnlm.runtime import console

_WAITING_SHARE = 0.1


def _loss_fell(history: History, since_tokens: float) -> bool:
    tokens, losses = history.series["loss"].T
    before, after = losses[tokens <= since_tokens][-20:], losses[tokens > since_tokens][-20:]
    return bool(len(before) and len(after) and np.median(after) < np.median(before))


def _diverged(history: History) -> str | None:
    losses = history.series["loss"][:, 1]
    if history.last.get("loss", 0) is None:
        return "The run has diverged: its latest loss is not a number."
    stretches = [float(np.median(part)) for part in np.array_split(losses, max(1, min(20, len(losses) // 3)))]
    if stretches[-1] > min(stretches) + max(0.5, 0.2 * min(stretches)):
        return f"The run has diverged: its loss rose from {min(stretches):.2f} to {stretches[-1]:.2f}."
    return None


def findings(history: History) -> list[str]:
    found, last = [], history.last
    if "loss" in history.series and (diverged := _diverged(history)):
        found.append(f"{diverged} Lower optim.lr, or lengthen the warm-up.")
    elif history.evaluations and "loss" in history.series:
        best, latest = min(history.evaluations, key=lambda row: row["val_loss"]), history.evaluations[-1]
        if latest["val_loss"] > 1.01 * best["val_loss"] and _loss_fell(history, best["tokens"]):
            found.append(
                f"The model is overfitting: its validation loss was lowest at step {best['step']:,} "
                f"({best['val_loss']:.3f}) and is now {latest['val_loss']:.3f}, while its training loss fell. "
                "Give more data, train for fewer epochs, or set checkpoint.export to best."
            )
    if (waited := last.get("waited_seconds", 0)) > max(1, _WAITING_SHARE * last.get("seconds", 0)):
        found.append(
            f"The run spent {console.duration(waited)} of {console.duration(last['seconds'])} waiting on data. "
            "Tokenise it first with kilnlm prepare, or put the cache on a faster disk."
        )
    counts = Counter(event.get("event") for event in history.events)
    if counts["gave_up"]:
        found.append("The run stopped, as rolling back did not get it past its trouble. Lower optim.lr.")
    elif counts["rollback"]:
        found.append(f"The run was rolled back {counts['rollback']} time(s). events.jsonl has the batches.")
    if counts["skip"] > max(20 * (history.keys["train.precision"] == "fp16"), 0.01 * last.get("step", 0)):
        found.append(
            f"{counts['skip']:,} of {last.get('step', 0):,} steps were skipped. See the events below."
        )
    return found
