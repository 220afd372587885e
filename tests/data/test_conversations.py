"""From records of conversations to the batches that a model sees."""

import json
import random
from functools import partial

import numpy as np
import pandas
import pytest
from chats import assistant, chatml, conversations, user, write_records
from data.kit import BYTES, opened
from hypothesis import given
from hypothesis import strategies as st

import kilnlm
from kilnlm import UserError
from kilnlm.cli.data_summary import describe
from kilnlm.data.sampling.conversation_packing import assign_sequences
from kilnlm.tokenizers.chatml import with_chat_template

CHAT_BYTES = with_chat_template(BYTES, add_bos=False)
PLAIN = [user("Add\n\n1, 2"), assistant("3")]
WITH_SYSTEM = [{"role": "system", "content": "Sum."}, *PLAIN]


def seen(path, seq_len=200, epochs=1, **options):
    """Each document of the first epochs, with [] around the targets that count."""
    with opened(path, CHAT_BYTES, **{"mask_documents": True} | options) as corpus:
        sampler = corpus.sampler(seq_len, seed=0)
        batch = sampler.batch(range(epochs * sampler.sequences_per_epoch))
    found = []
    for row, length in enumerate(batch.lengths):
        documents = np.zeros(length) if batch.documents is None else batch.documents[row, :length]
        for number in np.unique(documents):
            (places,) = np.nonzero(documents == number)
            text, is_open = "", False
            for place in places:
                text += CHAT_BYTES.decode([batch.inputs[row, place]], special=True)
                if (batch.targets[row, place] >= 0) != is_open:
                    text += "]" if is_open else "["
                    is_open = not is_open
            found.append(
                text + (CHAT_BYTES.decode([batch.targets[row, place]], special=True) + "]") * is_open
            )
    return sorted(text.rstrip("\n") for text in found)


def marked(*all_messages):
    return sorted(chatml(messages, "[{}]").rstrip("\n") for messages in all_messages)


SCHEMAS = {
    "openai": ({"messages": WITH_SYSTEM, "id": "a"}, WITH_SYSTEM),
    "parts": (
        {
            "messages": [
                {"role": one["role"], "content": [{"type": "text", "text": text} for text in one["content"]]}
                for one in PLAIN
            ]
        },
        PLAIN,
    ),
    "sharegpt": (
        {
            "system": "Sum.",
            "conversations": [{"from": "human", "value": "Add\n\n1, 2"}, {"from": "gpt", "value": "3"}],
        },
        WITH_SYSTEM,
    ),
    "alpaca": ({"instruction": "Add", "input": "1, 2", "output": "3"}, PLAIN),
    "alpaca without input": ({"instruction": "Add\n\n1, 2", "input": "", "output": 3}, PLAIN),
    "alpaca with a response": (
        {"system_prompt": "Sum.", "instruction": "Add", "input": "1, 2", "response": "3"},
        WITH_SYSTEM,
    ),
    "history": (
        {"history": [["a", "b"]], "instruction": "Add", "context": "1, 2", "output": "3"},
        [user("a"), assistant("b"), *PLAIN],
    ),
    "messages as JSON": ({"messages": json.dumps(PLAIN)}, PLAIN),
    "messages as pandas writes them": ({"messages": repr(PLAIN)}, PLAIN),
    "lists": ({"prompt": WITH_SYSTEM[:2], "completion": PLAIN[1:]}, WITH_SYSTEM),
    "completion": ({"Prompt": "Add\n\n1, 2", "Completion": "3"}, PLAIN),
}


@pytest.mark.parametrize("container", ["jsonl", "json", "jsonl.gz", "csv", "parquet", "feather"])
@pytest.mark.parametrize("schema", SCHEMAS)
def test_each_schema_in_each_container(schema, container, tmp_path):
    (record, messages), path = SCHEMAS[schema], tmp_path / f"chats.{container}"
    table = pandas.DataFrame([record] * 2)
    if container == "csv":
        table.map(lambda cell: json.dumps(cell) if isinstance(cell, list) else cell).to_csv(path, index=False)
    elif container == "json":
        path.write_text(json.dumps([record] * 2, indent=2))
    elif "jsonl" in container:
        table.to_json(path, orient="records", lines=True)
    else:
        getattr(table, f"to_{container}")(path)
    assert seen(path) == marked(messages, messages)


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.txt"])
def test_bare_lists_of_messages(name, tmp_path):
    both = [PLAIN, WITH_SYSTEM]
    (tmp_path / name).write_text(
        json.dumps(both, indent=1) if name == "a.json" else "\n".join(map(json.dumps, both))
    )
    assert seen(tmp_path / name) == marked(*both)


def test_a_field_that_the_first_records_lack_is_read(tmp_path):
    records = [{"instruction": "a", "output": "b"}] * 150 + [SCHEMAS["alpaca"][0] | {"system": "Sum."}]
    assert marked(WITH_SYSTEM)[0] in seen(write_records(tmp_path / "a.jsonl", records))


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv", "a.parquet"])
def test_much_text_beside_the_conversations_is_named(name, tmp_path, capsys):
    passages = [
        f"Passage {number} tells at some length of a cat, and then of a dog that chased it."
        for number in range(40)
    ]
    table = pandas.DataFrame(
        {"passage": passages, "prompt": [f"Who {n}?" for n in range(40)], "completion": "A cat"}
    )
    write = {
        "a.jsonl": partial(table.to_json, orient="records", lines=True),
        "a.csv": partial(table.to_csv, index=False),
        "a.parquet": table.to_parquet,
    }
    write[name](tmp_path / name)
    seen(tmp_path / name)
    assert "The field 'passage'" in capsys.readouterr().err


@pytest.mark.parametrize(
    "record",
    [
        {"body": "A tale", "prompt": 3, "response": 200},
        {"prompt": "A tale", "response": 1},
        {"prompt": None, "completion": "A tale"},
    ],
)
def test_records_with_one_text_stay_plain_text(record, tmp_path):
    assert (
        kilnlm.prepare(data=write_records(tmp_path / "a.jsonl", [record] * 2), tokenizer="bytes")["bytes"]
        == 12
    )


def test_a_run_from_before_conversations_reads_its_data_as_it_did(tmp_path):
    path = write_records(tmp_path / "a.jsonl", [SCHEMAS["messages as JSON"][0]] * 2)
    check = kilnlm.prepare(data=path, tokenizer="bytes", **{"data.pipeline_version": 2})
    assert check["bytes"] == 2 * len(json.dumps(PLAIN))


def test_the_key_takes_conversations_from_python_and_leaves_plain_text_beside_them():
    keys = {"tokenizer": "bytes", "data.conversations": True, "val": [{"text": "A tale"}]}
    check = kilnlm.prepare(keys, data=[SCHEMAS["alpaca"][0] | {"text": "Add 1 and 2: 3"}])
    assert check["samples"][0]["counted_targets"] == 2 and check["sources"][1]["bytes"] == 6


@pytest.mark.parametrize(
    "data", [[PLAIN], [{"messages": PLAIN}], [SCHEMAS["alpaca"][0]], pandas.DataFrame([{"messages": PLAIN}])]
)
def test_conversations_from_python_and_what_prepare_shows(data):
    check = kilnlm.prepare(data=data, tokenizer="bytes")
    assert "  | <|im_start|>assistant\n  | «3<|im_end|>»" in describe(check)
    assert check["samples"][0]["counted_targets"] == 2


def test_what_cannot_be_learnt_is_counted_with_its_line(tmp_path):
    records = [
        PLAIN,
        [user("a"), {"role": "tool", "content": "b"}, assistant("c")],
        [user("a"), assistant(" ")],
        [user("a")],
        [{"role": "user", "content": [{"type": "image_url"}]}, assistant("c")],
        [user("a"), {"role": "assistant", "content": None, "tool_calls": [{}]}],
        {"messages": "hello"},
        [user(""), assistant("c")],
        [user("a"), assistant(["one", "or the other"])],
    ]
    path = write_records(tmp_path / "a.jsonl", records)
    (source,) = kilnlm.prepare(data=path, tokenizer="bytes")["sources"]
    assert {reason: at.removeprefix(f"{path}, ") for reason, (at,) in source["skipped_at"].items()} == {
        "unknown role": "line 2 ('tool')",
        "empty reply": "line 3",
        "no reply": "line 4",
        "content other than text": "line 5 ('image_url')",
        "tool calls": "line 6",
        "messages that are not JSON": "line 7",
        "empty prompt": "line 8",
        "several texts in place of one": "line 9",
    }
    assert source["documents"] == 1


def test_a_conversation_that_the_template_refuses_is_counted(tmp_path):
    tokenizer = with_chat_template(BYTES, add_bos=False)
    refusal = "{{ raise_exception('No system role') if messages[0].role == 'system' }}"
    tokenizer.chat_templates = {"default": refusal + tokenizer.chat_templates["default"]}
    with opened(write_records(tmp_path / "a.jsonl", [PLAIN, WITH_SYSTEM, PLAIN]), tokenizer) as corpus:
        (source,) = corpus.summary()["sources"]
    assert source["documents"] == 2
    assert source["skipped_at"] == {
        "refused by the chat template": [f"{tmp_path / 'a.jsonl'}, line 2 (No system role)"]
    }


def test_a_reply_that_is_only_context_is_not_learnt(tmp_path):
    earlier = [user("a"), assistant("b")]
    weighted = {"messages": [earlier[0], earlier[1] | {"weight": 0}, *PLAIN]}
    for number, record in enumerate((weighted, {"prompt": [*earlier, PLAIN[0]], "completion": PLAIN[1:]})):
        assert seen(write_records(tmp_path / f"{number}.jsonl", [record])) == [
            chatml(earlier) + marked(PLAIN)[0]
        ]


def test_a_key_has_all_of_it_learnt(tmp_path):
    (text,) = seen(write_records(tmp_path / "a.jsonl", [PLAIN]), chat_loss="all")
    assert text == chatml(PLAIN).replace("<|im_start|>", "<|im_start|>[", 1) + "]"


def test_a_text_field_beside_a_conversation_is_read_as_before_and_the_key_is_named(tmp_path, capsys):
    path = write_records(tmp_path / "a.jsonl", [SCHEMAS["alpaca"][0] | {"text": "Add 1 and 2: 3"}] * 2)
    assert kilnlm.prepare(data=path, tokenizer="bytes")["bytes"] == 28
    assert "set data.conversations to true" in capsys.readouterr().err
    assert seen(path, conversations=True) == marked(PLAIN, PLAIN)
    other = write_records(tmp_path / "b.jsonl", [{"chosen": PLAIN, "rejected": WITH_SYSTEM}])
    assert seen(other, conversations=True, text_field="chosen") == marked(PLAIN)


def test_one_source_holds_one_kind(tmp_path):
    write_records(tmp_path / "a.jsonl", [PLAIN] * 2)
    write_records(tmp_path / "b.jsonl", [{"text": "Once upon a time"}] * 2)
    with pytest.raises(UserError, match="its own --data"):
        kilnlm.prepare(data=tmp_path, tokenizer="bytes")


def test_an_epoch_has_every_conversation_once_whole_and_with_little_padding(tmp_path):
    made = conversations(300)
    path = write_records(tmp_path / "a.jsonl", made)
    assert seen(path, seq_len=400, epochs=2) == marked(*made, *made)
    assert seen(path, seq_len=400, mask_documents=False) == marked(*made)
    assert 0 < kilnlm.prepare(data=path, tokenizer="bytes")["padding"] < 0.1


def test_the_default_length_avoids_padding_where_all_are_alike(tmp_path):
    made = [[user(f"{number:0>100}"), assistant("a" * 25)] for number in range(200)]  # 146 tokens
    check = kilnlm.prepare(data=write_records(tmp_path / "a.jsonl", made), tokenizer="bytes")
    assert check["seq_len"] == 320 and check["padding"] < 0.1


@given(st.lists(st.integers(1, 20), max_size=40))
def test_no_sequence_is_overfull_and_no_two_would_fit_in_one(lengths):
    sizes = np.sort(np.bincount(assign_sequences(np.array(lengths, np.int64), 20), lengths))
    assert sizes.sum() == sum(lengths) and (sizes <= 20).all() and (len(sizes) < 2 or sizes[:2].sum() > 20)


def test_a_long_conversation_is_cut_at_a_turn_and_counted(tmp_path, capsys):
    records = [PLAIN * 5, [user("a"), assistant("b" * 100)], PLAIN]
    assert seen(write_records(tmp_path / "a.jsonl", records), seq_len=80) == marked(PLAIN * 2, PLAIN)
    assert "1 are cut at a turn, and 1 are left out" in capsys.readouterr().err
    with pytest.raises(UserError, match=r"Raise --train\.seq_len"):
        seen(tmp_path / "a.jsonl", seq_len=8)


@pytest.mark.parametrize("count", [30, 2000])
def test_validation_holds_out_whole_conversations_even_beside_plain_validation_text(count, tmp_path):
    rng = random.Random(0)
    made = [[user(str(number)), assistant("a" * rng.randint(1, 40))] for number in range(count)]
    (tmp_path / "plain.txt").write_text("Once upon a time. " * 20)
    path, options = (
        write_records(tmp_path / "a.jsonl", made),
        {"val": tmp_path / "plain.txt", "val_fraction": 0.1},
    )
    with opened(path, CHAT_BYTES, **options) as corpus:
        sets = corpus.validation_sets(100, None)
        batch = sets["a.jsonl"].batch(range(len(sets["a.jsonl"])))
    held_out = [
        CHAT_BYTES.decode(ids[:length], special=True)
        for ids, length in zip(batch.inputs, batch.lengths, strict=True)
    ]
    trained = [text.replace("[", "").replace("]", "") for text in seen(path, **options)]
    assert sorted(held_out + trained) == sorted(chatml(one).rstrip("\n") for one in made)
    assert "plain.txt" in sets and len(held_out) == pytest.approx(count / 10, rel=0.5)


def test_conversations_mix_with_plain_text_by_weight(tmp_path):
    (tmp_path / "plain.txt").write_text("z" * 5000)
    sources = [write_records(tmp_path / "a.jsonl", conversations(100)), tmp_path / "plain.txt"]
    with opened(sources, CHAT_BYTES, weights=[3, 1], mask_documents=True) as corpus:
        batch = corpus.sampler(300, seed=0).batch(range(400))
    assert (batch.targets == ord("z")).sum() / batch.lengths.sum() == pytest.approx(0.25, abs=0.01)
