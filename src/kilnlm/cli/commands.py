"""One function a verb: call the API, and print its result on stdout."""

import json
import math
import sys
from argparse import Namespace
from typing import Any

import kilnlm
from kilnlm.cli.options import parse_options
from kilnlm.cli.tables import describe_plan, describe_recall
from kilnlm.runtime import console
from kilnlm.runtime.errors import UserError, did_you_mean
from kilnlm.runtime.launch import placement


def _print(text: str, end: str = "\n") -> None:
    """A terminal gets control characters spelt out; a pipe gets the text as it is."""
    text = console.printable(text) if sys.stdout.isatty() else text
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding), end=end, flush=True)


def _print_json(result: dict[str, Any]) -> None:
    def finite(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: finite(item) for key, item in value.items()}
        return None if isinstance(value, float) and not math.isfinite(value) else value

    _print(json.dumps(finite(result), indent=2))


def _print_once(text: str) -> None:
    if not ((place := placement()) and place.rank):
        _print(text)


def train(arguments: Namespace, options: list[str]) -> None:
    _print_once(str(kilnlm.train(arguments.recipe, **parse_options(options)).model))


def resume(arguments: Namespace, options: list[str]) -> None:
    _print_once(str(kilnlm.resume(arguments.subject, **parse_options(options)).model))


def prepare(arguments: Namespace, options: list[str]) -> None:
    from kilnlm.cli.data_summary import describe

    check = kilnlm.prepare(arguments.recipe, **parse_options(options))
    _print_once(json.dumps(check, indent=2) if arguments.json else describe(check))


def plan(arguments: Namespace, options: list[str]) -> None:
    result = kilnlm.plan(arguments.recipe, gpu=arguments.gpu, **parse_options(options))
    if arguments.json:
        _print_json(result)
    else:
        _print(describe_plan(result))
    for warning in result["warnings"]:
        console.warn(warning)


def recipes(arguments: Namespace, options: list[str]) -> None:
    texts = kilnlm.recipes()
    if arguments.name is None:
        for name, text in texts.items():
            _print(f"{name:<22}{text.splitlines()[0].removeprefix('# ')}")
    elif arguments.name in texts:
        _print(texts[arguments.name], end="")
    else:
        hint = did_you_mean(arguments.name, texts)
        raise UserError(f"There is no recipe {arguments.name}.{hint} `kilnlm recipes` lists them.")


def _eval_tasks(arguments: Namespace, options: list[str]) -> None:
    keys = parse_options(options)
    device = keys.pop("train.device", "auto")
    if keys or arguments.seq_len:
        raise UserError(
            f"eval --tasks has no use for --{next(iter(keys), 'seq-len')}. Leave out one of the two."
        )
    settings = {key: getattr(arguments, key) for key in ("task_path", "limit", "shots", "trust_remote_code")}
    result = kilnlm.evaluate_tasks(arguments.subject, arguments.tasks, device=device, **settings)
    if arguments.json:
        _print_json(result)
        return
    for task, figures in result["tasks"].items():
        shown = (f"{name} {value:.4g}" for name, value in figures.items() if isinstance(value, int | float))
        _print(f"{task}: {'  '.join(shown)}")


def eval(arguments: Namespace, options: list[str]) -> None:
    if arguments.tasks:
        _eval_tasks(arguments, options)
        return
    window = {"train.seq_len": arguments.seq_len} if arguments.seq_len else {}
    result = kilnlm.evaluate(
        arguments.subject, trust_remote_code=arguments.trust_remote_code, **parse_options(options) | window
    )
    if arguments.json:
        _print_json(result)
        return
    several = result["sources"] if len(result["sources"]) > 1 else {}
    for name, figures in (*several.items(), ("all" if several else "", result)):
        bits = f"  bits per byte {figures['bits_per_byte']:.4f}" if figures["bits_per_byte"] else ""
        line = f"loss {figures['loss']:.4f}  perplexity {figures['perplexity']:.2f}{bits}  tokens {figures['tokens']:,}"
        _print(f"{name}: {line}" if name else line)
    if "by_distance" in result:
        _print(describe_recall(result))


def generate(arguments: Namespace, options: list[str]) -> None:
    settings = {key: value for key, value in vars(arguments).items() if key not in ("verb", "subject")}
    pieces = kilnlm.stream(arguments.subject, **settings)
    _print(arguments.prompt, end="")
    for piece in pieces:
        _print(piece, end="")
    _print("")


def export(arguments: Namespace, options: list[str]) -> None:
    settings = {key: value for key, value in vars(arguments).items() if key not in ("verb", "subject")}
    _print(str(kilnlm.export(arguments.subject, **settings)))


def report(arguments: Namespace, options: list[str]) -> None:
    _print(str(kilnlm.report(*arguments.runs, to=arguments.to)))


def cache(arguments: Namespace, options: list[str]) -> None:
    from kilnlm.data.tokenize.cache import cache_folder, clear, list_entries

    folder = cache_folder(arguments.folder)
    entries = clear(folder, arguments.names or None) if arguments.action == "clear" else list_entries(folder)
    for entry in entries:
        _print(f"{entry.name}  {console.size(entry.bytes):>9}  {entry.description}")
    total = console.size(sum(entry.bytes for entry in entries))
    _print(f"{'Cleared' if arguments.action == 'clear' else 'In all'} {total} in {folder}")


def keys(arguments: Namespace, options: list[str]) -> None:
    from kilnlm.config.reference import reference

    _print(reference(), end="")
