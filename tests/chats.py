"""Conversations that a tiny model learns in a moment."""

import json
import random

ANIMALS = {"cat": "meow", "dog": "woof", "owl": "hoot", "cow": "moo"}
BOT = {
    "tokenizer": "bpe:320",
    "model.hidden_size": 32,
    "model.num_hidden_layers": 2,
    "model.num_attention_heads": 2,
    "train.seq_len": 96,
    "train.batch_size": 4,
    "train.steps": 120,
    "train.device": "cpu",
    "data.val_fraction": 0.05,
    "eval.every": 60,
}


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


def question(animal):
    return f"What is the sound of the {animal}"


def answer(animal):
    return f"It says {ANIMALS[animal]}."


def conversations(count=400, seed=0):
    """Of one to four exchanges, some with a system prompt."""
    rng = random.Random(seed)
    made = []
    for _ in range(count):
        messages = [{"role": "system", "content": "Be brief."}] if rng.random() < 0.3 else []
        for animal in rng.choices(list(ANIMALS), k=rng.randint(1, 4)):
            messages += [user(question(animal)), assistant(answer(animal))]
        made.append(messages)
    return made


def write_records(path, records):
    """A list of messages stands for a record in OpenAI's format."""
    records = [{"messages": record} if isinstance(record, list) else record for record in records]
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def chatml(messages, learnt="{}"):
    def turn(message):
        body = f"{message['content']}<|im_end|>"
        return f"<|im_start|>{message['role']}\n{learnt.format(body) if message['role'] == 'assistant' else body}\n"

    return "".join(map(turn, messages))
