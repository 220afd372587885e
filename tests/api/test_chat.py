"""Training on conversations, talking to the model, and its exports in other programs."""

import json
import os
import pty
import select
import shutil
import signal
import socket
import subprocess
import time
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
import torch
import transformers
from chats import ANIMALS, BOT, answer, assistant, conversations, question, user, write_records
from running import COMMAND, command, losses, rows, same_weights, stopped, weights

import kilnlm
from kilnlm import UserError
from kilnlm.runs.folder import RunFolder

HISTORY = [
    {"role": "system", "content": "Be brief."},
    user(question("cat")),
    assistant(answer("cat")),
    user(question("owl")),
]
PROMPTS = [[user(question("dog"))], HISTORY, [user("Tell me of the hill, é")]]


@pytest.fixture(scope="module")
def chats(tmp_path_factory):
    return write_records(tmp_path_factory.mktemp("chats") / "chats.jsonl", conversations())


@pytest.fixture(scope="module")
def bot(chats):
    return kilnlm.train(BOT, data=chats, out=chats.parent / "bot").out


@pytest.fixture(scope="module")
def replies(bot):
    return [kilnlm.chat(bot, prompt, temperature=0) for prompt in PROMPTS]


def test_a_model_from_scratch_answers_and_stops(bot, replies):
    assert replies[:2] == [answer("dog"), answer("owl")]
    last = [row for row in rows(bot / "samples.jsonl") if row["step"] == BOT["train.steps"]]
    assert last and all(row["text"] == answer(row["prompt"].split()[-1]) for row in last)
    assert "Greedy reply" in (bot / "report.html").read_text()


def test_loss_and_gradients_equal_a_plain_transformers_loop(bot, tmp_path):
    """With a huge epsilon, AdamW's first step is the gradient times lr / eps."""
    made = conversations(12, seed=1)
    keys = {"model.init_from": bot, "data.val_fraction": 0, "train.steps": 1, "train.seq_len": 96}
    keys |= {
        "optim": {
            "name": "adamw",
            "lr": 1e4,
            "eps": 1e4,
            "weight_decay": 0,
            "clip": 0,
            "schedule": "constant",
        }
    }
    sequences = kilnlm.prepare(keys, data=made)["rows"]
    run = kilnlm.train(
        keys, data=made, out=tmp_path / "run", train={"batch_size": sequences, "micro_batch_size": 2}
    )
    assert sequences < len(made) - 2

    model = transformers.AutoModelForCausalLM.from_pretrained(bot / "model")
    tokenizer, total, count = transformers.AutoTokenizer.from_pretrained(bot / "model"), 0, 0
    for messages in made:
        ids = torch.tensor([tokenizer.apply_chat_template(messages, return_dict=False)])
        labels = torch.full_like(ids, -100)
        for index in (index for index, one in enumerate(messages) if one["role"] == "assistant"):
            start = len(
                tokenizer.apply_chat_template(messages[:index], add_generation_prompt=True, return_dict=False)
            )
            stop = (
                len(tokenizer.apply_chat_template(messages[: index + 1], return_dict=False)) - 1
            )  # the line end
            labels[0, start:stop] = ids[0, start:stop]
        total += model(ids, labels=labels).loss * (labels != -100).sum()
        count += (labels != -100).sum()
    (total / count).backward()
    assert losses(run.out) == [pytest.approx((total / count).item(), rel=1e-3)]
    trained = weights(run.out)
    for name, parameter in model.named_parameters():
        torch.testing.assert_close(parameter.data - trained[name], parameter.grad, rtol=1e-2, atol=5e-7)


def test_a_new_bpe_reserves_the_markers_and_its_model_is_a_base_model(trained):
    tokenizer = transformers.AutoTokenizer.from_pretrained(trained / "model")
    assert tokenizer.encode("<|im_start|><|im_end|>") == [298, 299] and tokenizer.chat_template is None
    with pytest.raises(UserError, match=r"base model.*kilnlm generate.*--model\.init_from"):
        kilnlm.chat(trained, "Hello")


def test_a_released_model_grows_its_embedding_resumes_exactly_and_reports_what_it_forgets(
    chats, corpus, tmp_path
):
    base = Path(__file__).parents[1] / "runs/release-0.1.0/models/llama"
    keys = {"model.init_from": base, "data": chats, "val": corpus, "train.steps": 6, "train.seq_len": 300}
    keys |= {"train.batch_size": 2, "eval.max_tokens": 600, "data.val_fraction": 0.05}
    whole = kilnlm.train(keys, out=tmp_path / "whole")
    stopped(keys | {"out": tmp_path / "broken"}, 3)
    assert same_weights(kilnlm.resume(tmp_path / "broken").out, whole.out)

    size = json.loads((base / "config.json").read_text())["vocab_size"]
    assert len(weights(whole.out)["model.embed_tokens.weight"]) == size + 2
    assert size + 1 in json.loads((whole.model / "generation_config.json").read_text())["eos_token_id"]
    assert (
        whole.metrics["val_loss"]
        == whole.metrics["val_loss/chats.jsonl"]
        != whole.metrics["val_loss/corpus.jsonl"]
    )
    before, after = (probe["plain_text"]["corpus.jsonl"] for probe in RunFolder(whole.out).events_of("probe"))
    assert f"<td>{after - before:+.3f}</td>" in (whole.out / "report.html").read_text()


@pytest.mark.parametrize("keys", [{"train.epochs": 2}, {"budget": "10m"}])
def test_fine_tuning_ends_after_two_epochs_and_keeps_the_best_checkpoint(bot, corpus, keys, tmp_path):
    """They are epochs of the conversations, however much text there is for replay."""
    sources = [
        {"path": write_records(tmp_path / "a.jsonl", conversations(40)), "weight": 4},
        {"path": corpus, "weight": 1},
    ]
    run = RunFolder(kilnlm.train(keys, data=sources, out=tmp_path / "run", model={"init_from": bot}).out)
    assert list(run.metrics)[-1]["epochs/a.jsonl"] == pytest.approx(2, abs=0.3)
    assert run.config().checkpoint.export == "best" and run.config().data.chat_val_fraction == 0.05


def test_with_the_defaults_a_base_model_learns_to_stop(trained, tmp_path):
    data = [[user(f"the cat {number}"), assistant("the dog sees")] for number in range(800)]
    run = kilnlm.train(data=data, out=tmp_path, model={"init_from": trained})
    assert kilnlm.chat(run.out, "the cat 900", temperature=0, max_new_tokens=20) == "the dog sees"


def test_a_cool_down_takes_in_conversations(trained, corpus, chats, tmp_path):
    short = write_records(
        tmp_path / "short.jsonl", [[user(f"cat {number}"), assistant("sees")] for number in range(200)]
    )
    run = kilnlm.train(
        branch_from=trained, data=[corpus, short], out=tmp_path / "run", **{"data.weights": [1, 1]}
    )
    config = RunFolder(run.out).config()
    assert config.data.mask_documents and not config.train.context_warmup
    assert config.log.prompts and all(prompt.startswith("cat ") for prompt in config.log.prompts)
    assert isinstance(kilnlm.chat(run.out, "cat 1", max_new_tokens=3), str)


def test_eval_scores_the_replies_alone(bot, chats):
    tokenizer = transformers.AutoTokenizer.from_pretrained(bot / "model")
    score = kilnlm.evaluate(bot, [[user(question("cow")), assistant(answer("cow"))]] * 3)
    assert score["tokens"] == 3 * (len(tokenizer.encode(answer("cow"))) + 1) and score["loss"] < 0.1


def counted(bot, **options):
    """A chat, and the number of ids in each forward pass of its model."""
    model, passes = kilnlm.load(bot), []
    model.register_forward_pre_hook(lambda _, arguments: passes.append(arguments[0].shape[1]))
    return kilnlm.chat(model, **{"temperature": 0} | options), passes


def test_a_later_turn_reads_only_what_is_new(bot):
    chat, passes = counted(bot)
    assert [chat.reply(question("cat")) for _ in range(3)] == [answer("cat")] * 3
    first, *later = (length for length in passes if length > 1)
    assert later == [first + 2] * 2  # the end of the reply, and its line end


def test_the_kv_cache_changes_no_reply(bot):
    chat, _ = counted(bot, temperature=3, max_new_tokens=6)  # such text gives other ids than were sampled
    for animal in ("cat", "dog"):
        chat.reply(question(animal))
    chat._sampling = type(chat._sampling)(temperature=0)
    history = [*chat.messages, user("the")]
    assert (
        chat.reply("the") == kilnlm.chat(bot, history, temperature=0, max_new_tokens=6)
        and not chat.dropped_messages
    )


def test_a_full_context_drops_the_oldest_turns_and_keeps_the_system_prompt(bot):
    chat, passes = counted(bot, system="Be brief.")
    for animal in [*ANIMALS] * 3:
        assert chat.reply(question(animal)) == answer(animal)
    assert chat.messages[:2] == [HISTORY[0], user(chat.messages[1]["content"])]
    assert 0 < chat.dropped_messages == 25 - len(chat.messages) < 22 and max(passes) <= BOT["train.seq_len"]
    chat.reset()
    assert chat.messages == HISTORY[:1]


def test_an_interrupt_within_a_forward_pass_leaves_the_chat_usable(bot):
    chat, _ = counted(bot)

    def interrupt(*_):
        raise KeyboardInterrupt

    chat.reply(question("cat"))
    hook = chat._generator.model.module.model.layers[0].register_forward_hook(interrupt)
    with pytest.raises(KeyboardInterrupt):
        chat.reply(question("dog"))
    hook.remove()
    assert chat.reply(question("owl")) == answer("owl") and chat.messages[:-1] == HISTORY[1:]


def test_a_new_message_ends_a_reply_that_is_still_being_read(bot):
    chat = kilnlm.chat(bot, temperature=0)
    begun = next(unfinished := chat.stream(question("cat")))
    chat.reply(question("owl"))
    assert not list(unfinished) and chat.messages[:3] == [HISTORY[1], assistant(begun), HISTORY[3]]


def test_messages_that_make_no_prompt_are_refused(bot):
    with pytest.raises(UserError, match="other roles"):
        kilnlm.chat(bot, [{"role": "narrator", "content": "a"}, user("b")])
    with pytest.raises(UserError, match="two system prompts"):
        kilnlm.chat(bot, HISTORY, system="Be long.")


def test_with_a_prompt_the_command_prints_one_reply(bot):
    done = command("chat", bot, "--prompt", question("cow"), "--system", "Be brief.", "--temperature", 0)
    assert (done.stdout, done.stderr) == (answer("cow") + "\n", "")


def test_in_a_terminal(bot):
    """At this temperature the model writes every byte, and without its stop ids it would go on for minutes."""
    endless = "from kilnlm.inference import chat_session as c; d = c.decode_stream; "
    endless += "c.decode_stream = lambda t, p, ids, _: d(t, p, (i for i in ids if i)); "
    code = f"{endless}from kilnlm.cli.main import main; main()"
    ours, theirs = pty.openpty()
    words = [COMMAND[0], "-c", code, "chat", bot, "--temperature", "1000", "--max-new-tokens", "1000000"]
    process = subprocess.Popen(
        words, stdin=theirs, stdout=theirs, stderr=theirs, env=os.environ | {"TERM": "dumb"}
    )

    def read_until(text):
        shown, deadline = b"", time.monotonic() + 60
        while text not in shown:
            assert select.select([ours], [], [], max(0, deadline - time.monotonic()))[0], shown
            shown += os.read(ours, 4096)
        return shown

    try:
        read_until(b"> ")
        os.write(ours, b"caf\xe9\n")  # not UTF-8
        assert b"\x1b" not in read_until(b"\\x1b")
        process.send_signal(signal.SIGINT)
        os.write(ours, b"reset\x01/\n")  # Ctrl-A goes to the start of the line
        read_until(b"starts anew")
        os.write(ours, b"/exit\n")
        assert process.wait(60) == 0
    finally:
        process.kill()
        os.close(ours)
        os.close(theirs)


def test_transformers_pipeline_gives_the_same_replies(bot, replies):
    pipeline = transformers.pipeline("text-generation", str(bot / "model"))
    assert [
        pipeline(prompt, do_sample=False)[0]["generated_text"][-1]["content"] for prompt in PROMPTS
    ] == replies


@contextmanager
def served(words, health, environment=lambda address: {}):
    """On a free port of loopback. Yields a function that posts JSON to it, and its environment."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    address, opener = f"127.0.0.1:{port}", urllib.request.build_opener(urllib.request.ProxyHandler({}))
    env = os.environ | environment(address)

    def post(path, body=None):
        with opener.open(
            f"http://{address}{path}", body and json.dumps(body).encode(), timeout=120
        ) as response:
            return json.load(response)

    with subprocess.Popen([str(word).format(port=port) for word in words], env=env) as server:
        try:
            for _ in range(600):
                assert server.poll() is None
                with suppress(OSError):
                    post(health)
                    break
                time.sleep(0.1)
            yield post, env
        finally:
            server.terminate()


@pytest.mark.skipif(not shutil.which("llama-server"), reason="llama.cpp is not on the PATH")
def test_llama_server_gives_the_same_replies_and_stops(bot, replies, tmp_path):
    words = [
        "llama-server",
        "-m",
        kilnlm.export(bot, tmp_path / "bot.gguf"),
        "--host",
        "127.0.0.1",
        "--port",
        "{port}",
    ]
    with served([*words, "--threads", 1], "/health") as (post, _):
        bodies = [{"messages": prompt, "temperature": 0} for prompt in PROMPTS]
        choices = [post("/v1/chat/completions", body)["choices"][0] for body in bodies]
    assert [(one["message"]["content"], one["finish_reason"]) for one in choices] == [
        (one, "stop") for one in replies
    ]


@pytest.mark.skipif(not shutil.which("ollama"), reason="Ollama is not on the PATH")
def test_ollama_gives_the_same_replies_from_the_same_ids(bot, replies, tmp_path):
    folder = kilnlm.export(bot, tmp_path / "bot", format="ollama")
    tokenizer = transformers.AutoTokenizer.from_pretrained(bot / "model")

    def environment(address):
        return {"OLLAMA_HOST": address, "HOME": str(tmp_path), "OLLAMA_NO_CLOUD": "1"}

    with served(["ollama", "serve"], "/api/version", environment) as (post, env):
        subprocess.run(["ollama", "create", "bot", "-f", folder / "Modelfile"], env=env, check=True)
        for prompt, reply in zip(PROMPTS, replies, strict=True):
            options = {"temperature": 0, "num_thread": 1}
            done = post(
                "/api/chat", {"model": "bot", "messages": prompt, "stream": False, "options": options}
            )
            ids = tokenizer.apply_chat_template(prompt, add_generation_prompt=True, return_dict=False)
            assert (done["message"]["content"], done["done_reason"], done["prompt_eval_count"]) == (
                reply,
                "stop",
                len(ids),
            )
