"""What each verb's `--help` says below its options: examples, and the keys that it is most used with."""

VERBS = {
    "train": "prepare, train and export; the same command again resumes",
    "resume": "resume a run from its newest checkpoint, with its stored config",
    "status": "the state, progress and loss of every run below a folder",
    "clean": "extract, filter and deduplicate a pile of files, into a corpus to train on",
    "prepare": "tokenize only, and describe the data",
    "plan": "parameters, tokens, steps, memory, disk and time; trains nothing",
    "sweep": "train a grid of settings and rank them; the same command again resumes",
    "scaling": "fit a scaling law to runs or a CSV file, and predict a larger run",
    "eval": "loss, perplexity and bits per byte on the data given by --data PATH",
    "generate": "continue a prompt, by sampling or greedy decoding",
    "chat": "talk to a model that was trained on conversations",
    "export": "write a model as a Hugging Face folder or a GGUF file",
    "report": "one offline HTML page with the loss curves; several runs are overlaid",
    "recipes": "list the built-in recipes, or print one",
    "cache": "list the cached token shards and tokenizers, or clear them",
    "doctor": "check and time this machine, in about a minute; the output suits a bug report",
    "keys": "print the config reference, or search it",
}

EXAMPLES = {
    "train": [
        "--data notes/ --budget 10m --out run",
        "--data notes/ --model.hidden_size 256 --train.tokens 50M --optim.lr 0.01 --out run",
        "--data chats.jsonl --model.init_from run --out bot",
        "--from run --budget 20m --out longer",
    ],
    "resume": ["run", "run --devices 4 --train.time_limit 8h"],
    "status": ["", "runs/ --json"],
    "clean": [
        "--data pile/ --val val.jsonl --to corpus/",
        "--data crawl.warc.gz --languages de,en --to corpus/",
    ],
    "prepare": ["--data notes/", "--data table.csv --data.text_field body --tokenizer bpe:8192"],
    "plan": ["--data notes/ --budget 1h", "apex-350m --gpu H100 --devices 8"],
    "sweep": [
        "--data notes/ --train.tokens 2M --vary optim.lr=0.005,0.01,0.02 --seeds 3 --out lr",
        "--data notes/ --vary model.hidden_size=64,96,128 --vary train.tokens=1M,2M,4M --out ladder",
        "--data notes/ --vary 'optim.betas=[0.9,0.95],[0.8,0.99]' --out betas --dry-run",
    ],
    "scaling": ["ladder --parameters 5M --tokens 50M", "points.csv --compute 1e21"],
    "eval": [
        "run --data test.txt",
        "run --data wiki=wiki.txt --data code=src/ --json",
        "run --tasks hellaswag",
    ],
    "generate": ['run --prompt "Once upon"', 'run --prompt "def main" --temperature 0 --max-new-tokens 50'],
    "chat": ["bot", 'bot --system "Be brief." --prompt "Hello"'],
    "export": [
        "run --to model/ --dtype bf16",
        "run --to model.gguf --dtype q8_0",
        "bot --format ollama --to ollama/",
    ],
    "report": ["run", "run longer --to both.html", "runs/"],
    "recipes": ["", "apex-350m"],
    "cache": ["", "clear"],
    "doctor": ["", "--json"],
    "keys": ["warmup", "learning rate"],
}

_KEYS = {
    "--data PATH": "text or token files, a folder, a glob or a Hub data set; may repeat",
    "--val PATH": "validation data; by default 1% is split off the training data",
    "--data.text_field NAME": "the field or column that holds the text",
    "--tokenizer NAME": "bpe:N, bytes, a Hub name, a folder or a tokenizer.json",
    "--out FOLDER": "the run's folder",
    "--budget 10m": "the wall-clock time to spend; the model and hyperparameters are chosen to fit",
    "--train.tokens N": "the length of the run; or --train.steps, --train.epochs",
    "--train.seq_len N": "the sequence (context) length",
    "--train.batch_size N": "the global batch size, in sequences",
    "--train.micro_batch_size N": "sequences per forward pass; gradient accumulation makes up the batch",
    "--train.recompute": "activation (gradient) checkpointing: less memory, more compute",
    "--train.time_limit 8h": "save and stop before this much time has passed",
    "--train.device NAME": "cpu, cuda or mps",
    "--model.hidden_size N": "the width, from which the depth and the heads follow",
    "--model.init_from NAME": "start from the weights of a run, a folder or a Hub model",
    "--optim.lr RATE": "the peak learning rate: Muon's, or with --optim.name adamw AdamW's",
    "--eval.max_tokens N": "score only so many tokens of each source",
    "--devices N": "local ranks to start, for data parallelism (DDP or FSDP)",
    "--from RUN": "branch a run or a checkpoint, to cool it down now or extend it",
}
_OF_DATA = ("data", "val", "tokenizer")
_OF_A_RUN = ("budget", "train.tokens", "train.seq_len", "train.batch_size", "model.hidden_size", "optim.lr")
_OF_MEMORY = ("train.micro_batch_size", "train.recompute", "devices")
_MOST_USED = {
    "train": (*_OF_DATA, *_OF_A_RUN, *_OF_MEMORY, "out", "model.init_from", "from"),
    "resume": (*_OF_MEMORY, "train.time_limit"),
    "prepare": (*_OF_DATA, "data.text_field", "train.seq_len"),
    "plan": (*_OF_DATA, *_OF_A_RUN, *_OF_MEMORY),
    "sweep": (*_OF_DATA, *_OF_A_RUN, "devices"),
    "eval": ("data", "data.text_field", "tokenizer", "eval.max_tokens", "train.device"),
}
_ANY_KEY = (
    "RECIPE is a built-in name or a YAML file. Every config key is an option, and overrides the recipe."
)
_ABOUT_KEYS = {
    "train": f"{_ANY_KEY}\nThe usual flags of transformers and nanoGPT work too, such as --max_steps.",
    "resume": "It takes the config keys of the kinds free and hardware.",
    "eval": "--data NAME=PATH names a source, and each is also scored alone. It takes all data.* keys.",
}
_CLEAN_KEYS = """RECIPE is a YAML file of keys. `kilnlm keys clean` lists those of every stage. The most used:

  --data PATH            web pages, WARC, PDF, EPUB, DOCX, zip and tar, and all that train reads; may repeat
  --val PATH             remove documents that overlap this text; so does --clean.held_out PATH
  --languages de,en      keep only these languages, and source code
  --clean.mask           replace e-mail addresses, IP addresses and keys by placeholders
  --clean.quality false  turn a stage off; also clean.repetition, clean.near_duplicates and others
  --data.workers N       processes; by default one for each core"""


def epilog(verb: str) -> str:
    examples = (f"  kilnlm {verb} {words}".rstrip() for words in EXAMPLES[verb])
    parts = ["\n".join(["examples:", *examples])]
    if verb in _MOST_USED:
        parts.append(
            f"{_ABOUT_KEYS.get(verb, _ANY_KEY)}\n`kilnlm keys WORD` searches the keys. The most used:"
        )
        used = [option for option in _KEYS if option.split()[0].removeprefix("--") in _MOST_USED[verb]]
        parts.append("\n".join(f"  {option:<28}{_KEYS[option]}" for option in used))
    if verb == "clean":
        parts.append(_CLEAN_KEYS)
    return "\n\n".join(parts)
