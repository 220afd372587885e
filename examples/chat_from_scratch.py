"""A chat model from scratch, which answers questions about sentences that it has never seen. Nothing is downloaded.

The sentences are from the running Python's own docstrings and comments.
"""

import random
import re
import sys
import sysconfig
from pathlib import Path

import kilnlm

OUT = Path("runs/chat-from-scratch")
BUDGET = sys.argv[1] if len(sys.argv) > 1 else "2m"
TESTED = 300
QUESTIONS_PER_SENTENCE = 4


def read_sentences() -> list[list[str]]:
    """As words, of which none occurs twice."""
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    text = " ".join(" ".join(file.read_text("utf-8").replace("#", " ").split()) for file in files)
    sentences = {
        tuple(found.lower().split()) for found in re.findall(r"\b[A-Z][a-z]*(?: [a-z]+){4,11}(?=[.,] )", text)
    }
    return [list(words) for words in sorted(sentences) if len(set(words)) == len(words)]


def ask(words: list[str], rng: random.Random) -> dict[str, str]:
    place = rng.randrange(len(words) - 1)
    question, reply = rng.choice(
        [
            ("Which word is first?", f"It is {words[0]}."),
            ("Which word is last?", f"It is {words[-1]}."),
            (f"Which word follows {words[place]}?", f"After {words[place]} comes {words[place + 1]}."),
        ]
    )
    return {"prompt": f"Read this: {' '.join(words)}. {question}", "completion": reply}


rng = random.Random(0)
sentences = read_sentences()
rng.shuffle(sentences)
unseen, seen = sentences[:TESTED], sentences[TESTED:]
conversations = [ask(words, rng) for words in seen for _ in range(QUESTIONS_PER_SENTENCE)]
run = kilnlm.train(data=conversations, budget=BUDGET, out=OUT)

chat, right = kilnlm.chat(run.model, temperature=0, max_new_tokens=30), 0
for number, test in enumerate(ask(words, rng) for words in unseen):
    chat.reset()
    reply = chat.reply(test["prompt"])
    right += reply == test["completion"]
    if number < 5:
        print(f"\n> {test['prompt']}\n{reply}")
by_chance = sum(1 / len(words) for words in unseen) / TESTED
print(
    f"\n{right / TESTED:.0%} of {TESTED} replies are right. A word at random would be right in {by_chance:.0%}."
)
print(f"Talk to it with: kilnlm chat {run.out}")
