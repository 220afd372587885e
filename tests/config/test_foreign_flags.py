import dataclasses
import shlex

import pytest
import transformers

from kilnlm import UserError
from kilnlm.api.arguments import merge_config
from kilnlm.cli.options import parse_options
from kilnlm.config.flag_names import RENAMED
from kilnlm.config.schema import known_keys


def given(line, recipe=None):
    return merge_config(recipe, parse_options(shlex.split(line))).given()


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("--max_steps 1k --output-dir x --do_train", "--train.steps 1000 --out x"),
        ("--learning_rate 3e-4", "--optim.lr 3e-4 --optim.name adamw"),
        ("--learning_rate 0.02 --optim.name muon", "--optim.lr 0.02 --optim.name muon"),
        ("--learning_rate 1e-3 --from run", "--optim.lr 1e-3 --from run"),
        ("--optim adamw_torch --adam_beta2 0.98", "--optim.name adamw --optim.betas 0.9,0.98"),
        ("--beta1 0.8", "--optim.name adamw --optim.betas 0.8,0.95"),
        ("--optim.lr 0.5 --min_lr 0.05", "--optim.lr 0.5 --optim.final_lr_fraction 0.1"),
        (
            "--per_device_train_batch_size 4 --gradient_accumulation_steps 8 --devices 2",
            "--train.micro_batch_size 4 --train.batch_size 64 --devices 2",
        ),
        (
            "--per_device_train_batch_size 4 --devices 3",
            "--train.micro_batch_size 4 --train.batch_size 12 --devices 3",
        ),
        (
            "--per_device_train_batch_size 4 --train.batch_size 64",
            "--train.micro_batch_size 4 --train.batch_size 64",
        ),
        (
            "--batch_size 12 --gradient_accumulation_steps 40 --devices 8",
            "--train.micro_batch_size 12 --train.batch_size 480 --devices 8",
        ),
        (
            "--train.batch_size 64 --gradient_accumulation_steps 8 --devices 2",
            "--train.micro_batch_size 4 --train.batch_size 64 --devices 2",
        ),
        ("--max_steps -1 --warmup_steps 0 --warmup_ratio 0.1", "--optim.warmup_fraction 0.1"),
        ("--model org/name", "--model.init_from org/name"),
        ("--model qwen3 --n_embd=64", "--model.arch qwen3 --model.hidden_size 64"),
        ("--model own.py:Net", "--model.arch own.py:Net"),
        ("--config_name gpt2", "--model.arch hf --model.config gpt2"),
        ("--bf16 --fp16 False --compile=False", "--train.precision bf16 --train.compile false"),
        ("--dtype bfloat16 --report_to none", "--train.precision bf16 --log.trackers []"),
        (
            "--lr_scheduler_type constant_with_warmup --warmup_ratio 0.1",
            "--optim.schedule constant --optim.warmup_fraction 0.1",
        ),
        ("--train_file a.txt --validation_file b.txt", "--data a.txt --val b.txt"),
    ],
)
def test_a_flag_means_these_keys(theirs, ours):
    assert given(theirs) == given(ours)


def test_flags_override_a_recipe_and_work_in_a_file(tmp_path):
    keys = given("--max_steps 7 --gradient_accumulation_steps 6 --devices 1", "arc-100m")
    assert (keys["train.steps"], keys["train.micro_batch_size"], "train.epochs" in keys) == (7, 8, False)
    (file := tmp_path / "args.yaml").write_text("max_steps: 5\nlearning_rate: 1e-4\n")
    assert given("--train.tokens 9", file) == {"train.tokens": 9, "optim.lr": 1e-4, "optim.name": "adamw"}


IN_A_FILE = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 8, "devices": 1}
IN_A_FILE |= {"learning_rate": 1e-3, "min_lr": 1e-4, "adam_beta1": 0.8}


@pytest.mark.parametrize("flag", [*IN_A_FILE, "adam_beta2"])
def test_a_flag_over_a_file_means_what_it_would_in_that_file(flag):
    value = 2 * IN_A_FILE.get(flag, 0.45) if flag != "adam_beta1" else 0.7
    assert (
        given(f"--{flag} {value}", IN_A_FILE) == given("", IN_A_FILE | {flag: value}) != given("", IN_A_FILE)
    )


def test_a_smaller_micro_batch_leaves_the_batch_of_a_file_or_a_recipe():
    assert given("--train.micro_batch_size 2", IN_A_FILE)["train.batch_size"] == 32
    assert given("--per_device_train_batch_size 2", "apex-350m")["train.batch_size"] == 256


def test_the_ranks_of_torchrun_count(monkeypatch):
    monkeypatch.setenv("RANK", "3")
    monkeypatch.setenv("WORLD_SIZE", "16")
    assert given("--per_device_train_batch_size 2")["train.batch_size"] == 32


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--batch_size 8", "train.batch_size for the sequences of a step"),
        ("--gradient_accumulation_steps 4", "needs --per_device_train_batch_size"),
        ("--gradient_accumulation_steps many --batch_size 2", "gradient_accumulation_steps is 'many'"),
        (
            "--batch_size 8 --per_device_train_batch_size 2 --gradient_accumulation_steps 2",
            "Unknown key batch_size",
        ),
        ("--max_steps 5 --train.steps 6", "both set train.steps"),
        ("--bf16 --fp16", "--fp16 and --bf16 both set"),
        ("--resume_from_checkpoint x", "The same command resumes"),
        ("--min_lr 1e-5", "optim.final_lr_fraction"),
        ("--train.max_steps 5", r"Did you mean train\.steps\?"),
        ("--optim.learning_rate 5", r"Did you mean optim\.lr\?"),
        ("--train.stpes 5", r"Did you mean train\.steps\?"),
        ("--train_steps 5", r"Did you mean train\.steps\?"),
        ("--train.patience 5", r"Did you mean guard\.patience\?"),
        ("--train.label_smoothing 5", "`kilnlm keys WORD` searches"),
    ],
)
def test_the_error_names_the_right_key(line, message):
    with pytest.raises(UserError, match=message):
        given(line)


def test_every_renamed_flag_stands_for_a_key_and_hides_none():
    assert set(RENAMED.values()) <= set(known_keys("llama")) and not RENAMED.keys() & set(known_keys("llama"))


def test_no_other_flag_of_transformers_gets_a_wrong_suggestion():
    suggested = {}
    for field in dataclasses.fields(transformers.TrainingArguments):
        try:
            given(f"--{field.name} 1")
        except UserError as error:
            if "Did you mean" in str(error):
                suggested[field.name] = str(error).partition("Did you mean ")[2]
    assert suggested == {"ddp_timeout": "train.timeout?"}
