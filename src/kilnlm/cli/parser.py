"""The verbs and their own options. Whatever else is on the line is a config key, for `options.py`."""

import argparse
import re
from collections.abc import Sequence
from typing import Any, NoReturn

from kilnlm import __version__
from kilnlm.cli.help_texts import VERBS, epilog
from kilnlm.runtime import console
from kilnlm.runtime.errors import UserError, did_you_mean

OPTION = re.compile(r"--[^\W\d_][^\s=]*(=|\Z)")
"""How an option starts. `---` and `--and so on` are values."""

_TOKENIZER_HELP = "in place of the model's own; MODEL/tokenizer.json reads that file as it is written"
_VERBS_WITH_RECIPE = ("train", "clean", "prepare", "plan", "sweep")
# These two take config keys beside a positional argument, which must then come first.
_LEADING_POSITIONAL = {"resume": "RUN", "eval": "MODEL"}
_VERBS_WITH_CONFIG_KEYS = (*_VERBS_WITH_RECIPE, *_LEADING_POSITIONAL)
_TASK_OPTIONS = ("--task-path", "--limit", "--shots")


def say_last_counts(option: str) -> None:
    """A script overrides its defaults by repeating an option, so that is no error."""
    console.say(f"{option} is given more than once. The last one counts.")


class _Parser(argparse.ArgumentParser):
    """Raises `UserError` in place of exiting, and knows the names of its options."""

    def __init__(self, **settings: Any) -> None:
        self.option_names: list[str] = []
        super().__init__(**settings)

    def add_argument(self, *names: str, **settings: Any) -> argparse.Action:
        action = super().add_argument(*names, **settings)
        self.option_names += action.option_strings
        return action

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message[0].upper()}{message[1:]}. See `{self.prog} --help`.")


def parse(words: Sequence[str]) -> tuple[argparse.Namespace, list[str]]:
    """The verb's own arguments, and the words that are left for the config."""
    parser, verbs = _build_parsers()
    words = words or ["--help"]
    _check_first_words(words, verbs)
    words = [_with_hyphens(word) for word in words]
    arguments, rest = parser.parse_known_args(words)
    verb = arguments.verb
    if verb is None:
        parser.error("a command is missing")
    if verb == "keys":  # a flag is looked up as it is typed
        arguments.words, rest = arguments.words + rest, []
    if rest and verb not in _VERBS_WITH_CONFIG_KEYS:
        hint = did_you_mean(rest[0], verbs[verb].option_names)
        raise UserError(f"kilnlm {verb} does not take {rest[0]}.{hint}")
    given_options = [word.partition("=")[0] for word in words]
    for option in verbs[verb].option_names:
        if given_options.count(option) > 1 and option != "--vary":
            say_last_counts(option)
        if option in _TASK_OPTIONS and option in given_options and not arguments.tasks:
            console.say(
                f"{option} has no effect without --tasks. To score less data, give --eval.max_tokens."
            )
    if verb in _VERBS_WITH_RECIPE:
        # As an optional positional, argparse would fill the recipe with the value of the first config key.
        has_recipe = bool(rest) and not rest[0].startswith("-")
        arguments.recipe = rest.pop(0) if has_recipe else None
    return arguments, rest


def _check_first_words(words: Sequence[str], verbs: dict[str, _Parser]) -> None:
    """Two mistakes for which argparse has a poor message, or none."""
    verb = words[0]
    if not verb.startswith("-") and verb not in verbs:
        raise UserError(f"There is no command {verb!r}.{did_you_mean(verb, verbs)} See `kilnlm --help`.")
    if verb in _LEADING_POSITIONAL and len(words) > 1 and words[1].startswith("--"):
        option = _with_hyphens(words[1]).partition("=")[0]
        # A config key's value would be taken for the positional.
        if option not in verbs[verb].option_names:
            positional = _LEADING_POSITIONAL[verb]
            raise UserError(f"Put {positional} before the options: kilnlm {verb} {positional} {words[1]} ...")


def _with_hyphens(word: str) -> str:
    """`--top_k=5` as `--top-k=5`."""
    if not OPTION.match(word):
        return word
    name, equals, value = word.partition("=")
    return name.replace("_", "-") + equals + value


def whole_number(text: str) -> int:
    """Takes `5G` or `1e3` as a config key does. argparse shows this function's name for a bad value."""
    from kilnlm.config.values import parse_count

    return parse_count(text)


def _build_parsers() -> tuple[_Parser, dict[str, _Parser]]:
    """The main parser, and each verb's."""
    parser = _Parser(prog="kilnlm", description="Pretrain a language model: text in, a model out.")
    parser.add_argument("--version", action="version", version=f"kilnlm {__version__}")
    subparsers = parser.add_subparsers(dest="verb", metavar="COMMAND")
    verbs: dict[str, _Parser] = {}
    for name, purpose in VERBS.items():
        takes_recipe = name in _VERBS_WITH_RECIPE
        verbs[name] = subparsers.add_parser(
            name,
            help=purpose,
            description=purpose,
            usage=f"kilnlm {name} [RECIPE] [options]" if takes_recipe else None,
            epilog=epilog(name),
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,  # or a config key could be read as the start of an option
        )

    for name in ("eval", "generate", "chat", "export"):
        _add_model_arguments(verbs[name])
    for name in ("clean", "prepare", "plan", "sweep", "scaling", "status", "eval", "doctor"):
        verbs[name].add_argument("--json", action="store_true", help="print one JSON object")
    for name in ("train", "resume", "sweep"):
        verbs[name].add_argument(
            "--quiet", action="store_true", help="print only warnings, errors and the result"
        )
    for name in ("train", "resume"):
        verbs[name].add_argument(
            "--verbose", action="store_true", help="print the reason for every automatic choice"
        )
    verbs["status"].add_argument(
        "folder", nargs="?", default=".", metavar="FOLDER", help="(default: this one)"
    )
    verbs["keys"].add_argument("words", nargs="*", metavar="WORD", help="show only the keys that have these")
    verbs["clean"].add_argument("--to", metavar="DIR", help="the folder for the corpus")
    verbs["clean"].add_argument("--overwrite", action="store_true", help="replace an earlier corpus in it")
    verbs["resume"].add_argument("run", metavar="RUN", help="a run's folder")
    verbs["plan"].add_argument(
        "--gpu", metavar="NAME", help="estimate for this GPU, such as H100, times --devices"
    )
    verbs["recipes"].add_argument("name", nargs="?", metavar="NAME", help="the recipe to print")
    _add_sweep_arguments(verbs["sweep"])
    _add_scaling_arguments(verbs["scaling"])
    _add_eval_arguments(verbs["eval"])
    _add_generate_arguments(verbs["generate"])
    _add_chat_arguments(verbs["chat"])
    _add_export_arguments(verbs["export"])
    _add_report_arguments(verbs["report"])
    _add_cache_arguments(verbs["cache"])
    return parser, verbs


def _add_model_arguments(parser: _Parser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a run, a checkpoint, a model folder or a Hub name")
    add("--trust-remote-code", action="store_true", help="run code that comes with the model")


def _add_sweep_arguments(parser: _Parser) -> None:
    add = parser.add_argument
    add(
        "--vary",
        action="extend",
        nargs="+",
        default=[],
        metavar="KEY=A,B,C",
        help="a key and its values; may repeat",
    )
    add("--seeds", type=whole_number, default=1, metavar="N", help="runs of each setting (default: 1)")
    add("--out", metavar="DIR", help="the folder for the runs and the report")
    add("--parallel", type=whole_number, metavar="N", help="runs at a time (default: whatever is fastest)")
    add("--dry-run", action="store_true", help="plan every run, tell the time, and train nothing")


def _add_scaling_arguments(parser: _Parser) -> None:
    add = parser.add_argument
    add(
        "sources", nargs="+", metavar="SOURCE", help="a run, a sweep, or a CSV file of parameters,tokens,loss"
    )
    add("--parameters", metavar="N", help="with --tokens: predict the loss of this run")
    add("--tokens", metavar="D", help="its training tokens")
    add("--compute", metavar="FLOPS", help="find the best parameters and tokens for this compute")
    add("--to", metavar="PATH", help="the plot (default: scaling.png, in the sweep's folder or here)")


def _add_eval_arguments(parser: _Parser) -> None:
    add = parser.add_argument
    add("--seq-len", metavar="N", help="the context length of each window (default: as in training)")
    add(
        "--stride",
        type=whole_number,
        metavar="N",
        help="sliding windows, N tokens apart (default: no overlap)",
    )
    add("--tasks", metavar="A,B", help="run these lm-evaluation-harness tasks in place of --data")
    add("--task-path", metavar="FOLDER", help="where your own task files are")
    add("--limit", type=whole_number, metavar="N", help="the most examples to score per task")
    add("--shots", type=whole_number, metavar="N", help="few-shot examples in each prompt")


def _add_generate_arguments(parser: _Parser) -> None:
    add = parser.add_argument
    add("--prompt", default="", metavar="TEXT", help="the text to continue (default: start a document)")
    _add_sampling_arguments(parser, max_new_tokens=200)


def _add_chat_arguments(parser: _Parser) -> None:
    add = parser.add_argument
    add("--prompt", metavar="TEXT", help="print the reply to this message, and end (default: a conversation)")
    add("--system", metavar="TEXT", help="the system prompt")
    _add_sampling_arguments(parser, max_new_tokens=500)


def _add_sampling_arguments(parser: _Parser, max_new_tokens: int) -> None:
    add = parser.add_argument
    add(
        "--max-new-tokens",
        type=whole_number,
        default=max_new_tokens,
        metavar="N",
        help=f"unless EOS comes first (default: {max_new_tokens})",
    )
    add("--temperature", type=float, default=0.8, metavar="T", help="0 is greedy decoding (default: 0.8)")
    add("--top-k", type=whole_number, metavar="K", help="top-k sampling: only the K likeliest tokens")
    add("--top-p", type=float, default=1.0, metavar="P", help="nucleus sampling: the likeliest that sum to P")
    add("--seed", type=whole_number, default=0, metavar="S", help="the seed of the sampling (default: 0)")
    add("--tokenizer", metavar="NAME", help=_TOKENIZER_HELP)
    add("--device", choices=("auto", "cpu", "cuda", "mps"), default="auto", help="(default: auto)")


def _add_export_arguments(parser: _Parser) -> None:
    add = parser.add_argument
    add(
        "--format",
        choices=("hf", "gguf", "ollama"),
        help="by default gguf where --to ends in .gguf, and else hf",
    )
    add("--to", required=True, metavar="PATH", help="the folder or file to write")
    add(
        "--dtype",
        default="float32",
        help="f32 (default), f16, bf16; for gguf and ollama also the quantised q8_0",
    )
    add("--shard-size", type=whole_number, metavar="BYTES", help="of each safetensors shard (default: 5G)")
    add("--tokenizer", metavar="NAME", help=_TOKENIZER_HELP)
    add("--verify", action="store_true", help="also compare logits and token ids in transformers")


def _add_report_arguments(parser: _Parser) -> None:
    add = parser.add_argument
    add("runs", nargs="+", metavar="RUN", help="a run's folder, or a folder of runs")
    add("--to", metavar="PATH", help="(default: the run's report.html, or comparison.html)")


def _add_cache_arguments(parser: _Parser) -> None:
    add = parser.add_argument
    add("action", nargs="?", choices=("list", "clear"), default="list", help="(default: list)")
    add("names", nargs="*", metavar="NAME", help="entries to clear (default: all that are not in use)")
    add("--data.cache-dir", dest="folder", metavar="FOLDER", help="the cache, if it is not the default one")
