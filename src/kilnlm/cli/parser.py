"""The verbs and their own options. Whatever else is on the line is a config key."""

import argparse
from collections.abc import Sequence
from typing import NoReturn

from kilnlm import __version__
from kilnlm.runtime.errors import UserError, did_you_mean

_KEYS = """Every config key is an option, and beats the recipe. `kilnlm keys` lists them all. The usual ones:

  --data PATH          text or token files, a folder, a glob or a Hub data set; may repeat
  --val PATH           validation data; by default a small share is held out
  --out FOLDER         the run's folder
  --budget 10m         the time to spend; model and settings are chosen to fit
  --train.tokens N     the length of the run; or --train.steps, --train.epochs
  --tokenizer NAME     bpe:N, bytes, a Hub name, a folder or a tokenizer.json
  --devices N          local processes to start
  --from CHECKPOINT    branch a run with its full state: cool it down now, or extend it"""
_MODEL = "a run, a checkpoint, a model folder or a Hub name"
_TAKE_RECIPE = ("train", "prepare", "plan")
_TAKE_KEYS = (*_TAKE_RECIPE, "resume", "eval")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message[0].upper()}{message[1:]}. See `{self.prog} --help`.")


def whole_number(text: str) -> int:
    from kilnlm.config.values import parse_count

    return parse_count(text)


def _build() -> tuple[_Parser, dict[str, _Parser]]:
    parser = _Parser(prog="kilnlm", description="Pretrain a language model: text in, a model out.")
    parser.add_argument("--version", action="version", version=f"kilnlm {__version__}")
    verbs = parser.add_subparsers(dest="verb", metavar="COMMAND")

    def verb(name: str, purpose: str, subject: str | None = None) -> _Parser:
        with_recipe = name in _TAKE_RECIPE
        added = verbs.add_parser(
            name,
            help=purpose,
            description=purpose,
            usage=f"kilnlm {name} [RECIPE] [options]" if with_recipe else None,
            epilog=f"RECIPE is a built-in name or a YAML file.\n{_KEYS}" if with_recipe else None,
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )
        if subject:
            added.add_argument(
                "subject", metavar=subject, help=_MODEL if subject == "MODEL" else "a run's folder"
            )
        if subject == "MODEL":
            added.add_argument(
                "--trust-remote-code", action="store_true", help="run code that comes with the model"
            )
        if name in ("prepare", "plan", "eval"):
            added.add_argument("--json", action="store_true", help="print one JSON object")
        return added

    verb("train", "prepare, train and export; the same command again resumes")
    verb("resume", "go on from a run's stored config", "RUN")
    verb("prepare", "tokenise only, and describe the data")
    verb("plan", "parameters, tokens, steps, memory, disk and time; trains nothing").add_argument(
        "--gpu", metavar="NAME", help="estimate for this GPU, such as H100, times --devices"
    )

    scoring = verb("eval", "loss, perplexity and bits per byte on the data given by --data PATH", "MODEL")
    scoring.add_argument("--seq-len", metavar="N", help="tokens in a window (default: the trained length)")
    scoring.add_argument(
        "--tasks", metavar="A,B", help="run these lm-evaluation-harness tasks in place of --data"
    )
    scoring.add_argument("--task-path", metavar="FOLDER", help="where your own task files are")
    scoring.add_argument("--limit", type=whole_number, metavar="N", help="examples of each task")
    scoring.add_argument("--shots", type=whole_number, metavar="N", help="solved examples in each prompt")

    text = verb("generate", "continue a prompt", "MODEL")
    text.add_argument(
        "--prompt", default="", metavar="TEXT", help="the text to continue (default: start a document)"
    )
    text.add_argument("--max-new-tokens", type=whole_number, default=200, metavar="N", help="(default: 200)")
    text.add_argument(
        "--temperature", type=float, default=0.8, metavar="T", help="0 is greedy (default: 0.8)"
    )
    text.add_argument("--top-k", type=whole_number, metavar="K", help="draw from the K likeliest tokens")
    text.add_argument(
        "--top-p", type=float, default=1.0, metavar="P", help="draw from the likeliest that sum to P"
    )
    text.add_argument("--seed", type=whole_number, default=0, metavar="S", help="(default: 0)")
    text.add_argument("--tokenizer", metavar="NAME", help="for a model that was trained on token files")
    text.add_argument("--device", choices=("auto", "cpu", "cuda", "mps"), default="auto")

    export = verb("export", "write a model for other programs", "MODEL")
    export.add_argument("--format", choices=("hf", "gguf"), default="hf")
    export.add_argument("--to", required=True, metavar="PATH")
    export.add_argument("--dtype", default="float32", help="f32 (default), f16, bf16; for gguf also q8_0")
    export.add_argument(
        "--shard-size", type=whole_number, metavar="BYTES", help="of each hf file (default: 5G)"
    )
    export.add_argument("--verify", action="store_true", help="also check the result in transformers")

    report = verb("report", "one offline HTML page; several runs are overlaid")
    report.add_argument("runs", nargs="+", metavar="RUN")
    report.add_argument("--to", metavar="PATH", help="(default: the run's report.html, or comparison.html)")

    recipes = verb("recipes", "list the built-in recipes, or print one")
    recipes.add_argument("name", nargs="?", metavar="NAME")

    cache = verb("cache", "list the cached token stores and tokenizers, or clear them")
    cache.add_argument("action", nargs="?", choices=("list", "clear"), default="list")
    cache.add_argument(
        "names", nargs="*", metavar="NAME", help="entries to clear (default: all that are not in use)"
    )
    cache.add_argument("--data.cache-dir", dest="folder", metavar="FOLDER")

    verb("keys", "print the config reference")
    return parser, dict(verbs.choices)


def parse(words: Sequence[str]) -> tuple[argparse.Namespace, list[str]]:
    """The verb's own arguments, and the words that are left for the config."""
    parser, verbs = _build()
    if words and not words[0].startswith("-") and words[0] not in verbs:
        raise UserError(
            f"There is no command {words[0]!r}.{did_you_mean(words[0], verbs)} See `kilnlm --help`."
        )

    def hyphened(word: str) -> str:
        name, equals, value = word.partition("=")
        return name.replace("_", "-") + equals + value if word.startswith("--") else word

    if len(words) > 1 and words[0] in ("eval", "resume") and words[1].startswith("--"):
        own = verbs[words[0]]._option_string_actions
        if hyphened(words[1]).partition("=")[0] not in own:  # its value would be taken for the subject
            subject = "RUN" if words[0] == "resume" else "MODEL"
            raise UserError(f"Put {subject} before the options: kilnlm {words[0]} {subject} {words[1]} ...")
    arguments, rest = parser.parse_known_args([hyphened(word) for word in words] or ["--help"])
    if arguments.verb is None:
        parser.error("a command is missing")
    if rest and arguments.verb not in _TAKE_KEYS:
        known = verbs[arguments.verb]._option_string_actions
        raise UserError(f"kilnlm {arguments.verb} does not take {rest[0]}.{did_you_mean(rest[0], known)}")
    if arguments.verb in _TAKE_RECIPE:
        arguments.recipe = rest.pop(0) if rest and not rest[0].startswith("-") else None
    return arguments, rest
