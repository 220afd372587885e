"""One function per command: call the API, and print its result on stdout.

Each takes the command's own arguments, and the config keys that were given as options.
"""

import json
import sys
from argparse import Namespace
from collections.abc import Callable
from functools import partial
from typing import Any

import kilnlm
from kilnlm.cli.chat_loop import converse, write_reply
from kilnlm.cli.clean_summary import describe_corpus
from kilnlm.cli.data_summary import describe
from kilnlm.cli.doctor_summary import describe_checkup
from kilnlm.cli.eval_summary import describe_scores, describe_task
from kilnlm.cli.options import parse_varied
from kilnlm.cli.plan_summary import describe_plan
from kilnlm.cli.tables import describe_scaling, describe_status, describe_sweep
from kilnlm.config.schema import KEY_OF_FUNCTION
from kilnlm.runs.logs import non_finite_to_null
from kilnlm.runtime import console
from kilnlm.runtime.errors import KilnError, UserError, did_you_mean
from kilnlm.runtime.launch import find_placement
from kilnlm.runtime.signals import signals_as_interrupts

Keys = dict[str, Any]

_EVAL_FLAGS = {"device": "train.device", "dtype": "train.precision", "batch_size": "train.micro_batch_size"}


def _print(text: str, end: str = "\n") -> None:
    """A terminal gets control characters escaped; a pipe gets the text as it is."""
    if sys.stdout.isatty():
        text = console.printable(text)
    encoding = sys.stdout.encoding or "utf-8"
    encodable = text.encode(encoding, "backslashreplace").decode(encoding)
    print(encodable, end=end, flush=True)


def _print_on_rank_zero(text: str) -> None:
    """For the commands that torchrun or srun may start on many ranks."""
    placement = find_placement()
    if placement is None or placement.rank == 0:
        _print(text)


def _print_json(result: dict[str, Any]) -> None:
    _print(json.dumps(non_finite_to_null(result), indent=2))


def _options_of(arguments: Namespace) -> dict[str, Any]:
    """For a command whose options are named after its function's parameters."""
    return {name: value for name, value in vars(arguments).items() if name not in ("verb", "model")}


def _verbosity(arguments: Namespace) -> Keys:
    return {"quiet": arguments.quiet, "verbose": arguments.verbose}


def _without_objects(keys: Keys) -> Keys:
    """These name Python objects in `kilnlm.train`, which a command line has none of."""
    for name, key in (*KEY_OF_FUNCTION.items(), ("callbacks", None)):
        if name in keys:
            raise UserError(
                f"Unknown key {name}. {f'Did you mean {key}?' if key else 'They are given from Python.'}"
            )
    return keys


def _train(arguments: Namespace, keys: Keys) -> None:
    result = kilnlm.train(arguments.recipe, **_verbosity(arguments) | _without_objects(keys))
    _print_on_rank_zero(str(result.model))


def _resume(arguments: Namespace, keys: Keys) -> None:
    result = kilnlm.resume(arguments.run, **_verbosity(arguments) | _without_objects(keys))
    _print_on_rank_zero(str(result.model))


def _clean(arguments: Namespace, keys: Keys) -> None:
    with signals_as_interrupts():
        summary = kilnlm.clean(
            arguments.recipe, **{"to": arguments.to, "overwrite": arguments.overwrite} | keys
        )
    _print_on_rank_zero(json.dumps(summary, indent=2) if arguments.json else describe_corpus(summary))


def _prepare(arguments: Namespace, keys: Keys) -> None:
    check = kilnlm.prepare(arguments.recipe, **keys)
    _print_on_rank_zero(json.dumps(check, indent=2) if arguments.json else describe(check))


def _plan(arguments: Namespace, keys: Keys) -> None:
    plan = kilnlm.plan(arguments.recipe, gpu=arguments.gpu, **keys)
    if arguments.json:
        _print_json(plan)
    else:
        _print(describe_plan(plan))
    for warning in plan["warnings"]:
        console.warn(warning)


def _sweep(arguments: Namespace, keys: Keys) -> None:
    options = {name: getattr(arguments, name) for name in ("seeds", "out", "parallel", "dry_run", "quiet")}
    result = kilnlm.sweep(
        arguments.recipe, vary=parse_varied(arguments.vary), **options | _without_objects(keys)
    )
    if arguments.json:
        _print_json(result)
    elif not arguments.dry_run:
        _print(describe_sweep(result))
    if result["failed"] and not arguments.dry_run:
        first, message = next(iter(result["failed"].items()))
        raise KilnError(
            f"{len(result['failed'])} run(s) failed, and the others are ranked. {first}: {message}"
        )


def _scaling(arguments: Namespace, keys: Keys) -> None:
    options = {name: getattr(arguments, name) for name in ("parameters", "tokens", "compute", "to")}
    result = kilnlm.scaling(*arguments.sources, **options)
    if arguments.json:
        _print_json(result)
    else:
        _print(describe_scaling(result))


def _status(arguments: Namespace, keys: Keys) -> None:
    result = kilnlm.status(arguments.folder)
    if arguments.json:
        _print_json(result)
    else:
        _print(describe_status(result, arguments.folder))


def _eval(arguments: Namespace, keys: Keys) -> None:
    keys = {_EVAL_FLAGS.get(key, key): value for key, value in keys.items()}
    if arguments.tasks:
        _eval_tasks(arguments, keys)
    else:
        _eval_data(arguments, keys)


def _eval_data(arguments: Namespace, keys: Keys) -> None:
    if arguments.seq_len:
        keys["train.seq_len"] = arguments.seq_len
    result = kilnlm.evaluate(
        arguments.model, stride=arguments.stride, trust_remote_code=arguments.trust_remote_code, **keys
    )
    if arguments.json:
        _print_json(result)
    else:
        _print(describe_scores(result))


def _eval_tasks(arguments: Namespace, keys: Keys) -> None:
    device = keys.pop("train.device", "auto")
    tokenizer = keys.pop("tokenizer", None)
    unused = list(keys)
    if arguments.seq_len:
        unused.append("seq-len")
    if arguments.stride is not None:
        unused.append("stride")
    if unused:
        raise UserError(f"eval --tasks has no use for --{unused[0]}. Leave out one of the two.")
    result = kilnlm.evaluate_tasks(
        arguments.model,
        arguments.tasks,
        task_path=arguments.task_path,
        limit=arguments.limit,
        shots=arguments.shots,
        tokenizer=tokenizer,
        device=device,
        trust_remote_code=arguments.trust_remote_code,
    )
    if arguments.json:
        _print_json(result)
    else:
        for task, metrics in result["tasks"].items():
            _print(describe_task(task, metrics))


def _generate(arguments: Namespace, keys: Keys) -> None:
    continuation = kilnlm.stream(arguments.model, **_options_of(arguments))
    _print(arguments.prompt, end="")
    for text in continuation:
        _print(text, end="")
    _print("")


def _chat(arguments: Namespace, keys: Keys) -> None:
    chat = kilnlm.chat(arguments.model, **_options_of(arguments) | {"prompt": None})
    write = partial(_print, end="")
    if arguments.prompt is None:
        converse(chat, write)
    else:
        write_reply(chat, arguments.prompt, write)


def _export(arguments: Namespace, keys: Keys) -> None:
    with signals_as_interrupts():
        target = kilnlm.export(arguments.model, **_options_of(arguments))
    _print(str(target))


def _report(arguments: Namespace, keys: Keys) -> None:
    _print(str(kilnlm.report(*arguments.runs, to=arguments.to)))


def _recipes(arguments: Namespace, keys: Keys) -> None:
    texts = kilnlm.recipes()
    if arguments.name is None:
        for name, text in texts.items():
            summary = text.splitlines()[0].removeprefix("# ")
            _print(f"{name:<22}{summary}")
    elif arguments.name in texts:
        _print(texts[arguments.name], end="")
    else:
        hint = did_you_mean(arguments.name, texts)
        raise UserError(f"There is no recipe {arguments.name}.{hint} `kilnlm recipes` lists them.")


def _cache(arguments: Namespace, keys: Keys) -> None:
    from kilnlm.data.tokenize.cache import cache_folder, clear, list_entries

    folder = cache_folder(arguments.folder)
    if arguments.action == "clear":
        entries = clear(folder, arguments.names or None)
        label = "Cleared"
    else:
        entries = list_entries(folder)
        label = "In all"
    for entry in entries:
        _print(f"{entry.name}  {console.format_bytes(entry.bytes):>9}  {entry.description}")
    total_bytes = sum(entry.bytes for entry in entries)
    _print(f"{label} {console.format_bytes(total_bytes)} in {folder}")


def _doctor(arguments: Namespace, keys: Keys) -> None:
    with signals_as_interrupts():
        result = kilnlm.doctor()
    if arguments.json:
        _print_json(result)
    else:
        _print(describe_checkup(result))
    if result["fixes"]:
        raise KilnError(f"These checks failed: {', '.join(result['fixes'])}. Each says how to fix it.")


def _keys(arguments: Namespace, keys: Keys) -> None:
    from kilnlm.config.reference import reference, search

    _print(search(arguments.words) if arguments.words else reference(), end="")


COMMANDS: dict[str, Callable[[Namespace, Keys], None]] = {
    "train": _train,
    "resume": _resume,
    "clean": _clean,
    "prepare": _prepare,
    "plan": _plan,
    "sweep": _sweep,
    "scaling": _scaling,
    "status": _status,
    "eval": _eval,
    "generate": _generate,
    "chat": _chat,
    "export": _export,
    "report": _report,
    "recipes": _recipes,
    "cache": _cache,
    "doctor": _doctor,
    "keys": _keys,
}
