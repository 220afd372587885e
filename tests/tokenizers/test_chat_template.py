"""Chat templates, against transformers' `apply_chat_template`."""

import pytest
import transformers
from chats import assistant, user
from data.kit import from_hub, llama_style
from hypothesis import given
from hypothesis import strategies as st

from kilnlm import UserError
from kilnlm.tokenizers import load_tokenizer
from kilnlm.tokenizers.chat_template import ChatTemplate, Message
from kilnlm.tokenizers.chatml import with_chat_template

INSTRUCT = "HuggingFaceTB/SmolLM2-135M-Instruct"
DIALOGUE = [
    user(" Add 12 and\n30. "),
    assistant("It is 42.\n"),
    user("Grüße 中"),
    assistant("  def f():\n\tpass"),
]
SYSTEM = {"role": "system", "content": "Be brief."}
# In the manner of Llama 2's, of Mistral's with its moving system prompt, and of one with transformers' own tag.
TEMPLATES = {
    "trimming": "{% for m in messages %}{% if m.role == 'assistant' %}{{ ' ' + m.content | trim + ' ' + eos_token }}"
    "{% else %}{{ bos_token + '[INST] ' + m.content | trim + ' [/INST]' }}{% endif %}{% endfor %}",
    "moving": "{{ bos_token }}{% for m in messages if m.role != 'system' %}{% if m.role == 'user' %}[INST]"
    "{{ 'Be brief. ' if loop.last }}{{ m.content }}[/INST]{% else %} {{ m.content + eos_token }}{% endif %}"
    "{% endfor %}",
    "tagged": "{% for m in messages %}\n  {% if m.role == 'assistant' %}\nA:{% generation %} {{ m.content }}"
    "{{ eos_token }}{% endgeneration %}\n  {% else %}\nQ: {{ m.content | tojson }}\n  {% endif %}\n{% endfor %}"
    "{% if add_generation_prompt %}A:{% endif %}",
}


def ours(tokenizer, messages):
    template = ChatTemplate(tokenizer)
    ((ids, in_reply),) = template.encode([template.render([Message(**one) for one in messages])])
    return ids.tolist(), tokenizer.decode(ids[in_reply].tolist(), special=True)


def assert_as_in_transformers(tokenizer, theirs):
    for messages in (DIALOGUE, [SYSTEM, *DIALOGUE]):
        assert ours(tokenizer, messages)[0] == theirs.apply_chat_template(messages, return_dict=False)
        prompt = theirs.apply_chat_template(messages[:-1], add_generation_prompt=True, return_dict=False)
        assert ChatTemplate(tokenizer).encode_prompt([Message(**one) for one in messages[:-1]]) == prompt


def test_a_real_template_gives_the_ids_of_transformers():
    tokenizer = from_hub(INSTRUCT)
    assert with_chat_template(tokenizer, add_bos=False) is tokenizer
    assert_as_in_transformers(tokenizer, transformers.AutoTokenizer.from_pretrained(INSTRUCT))
    ids, replies = ours(tokenizer, [user("Hi"), assistant("One."), user("More"), assistant("Two.")])
    assert replies == "One.<|im_end|>Two.<|im_end|>"
    assert ChatTemplate(tokenizer).first_user_message(ids) == "Hi"


@pytest.mark.parametrize("metaspace", [False, True])
@pytest.mark.parametrize("name", [*TEMPLATES, "chatml"])
def test_other_templates_on_a_sentencepiece_tokenizer(name, metaspace, tmp_path):
    (tmp_path / "llama.json").write_text(llama_style(metaspace), "utf-8")
    tokenizer = load_tokenizer(str(tmp_path / "llama.json"))
    if name in TEMPLATES:
        tokenizer.chat_templates = {"default": TEMPLATES[name]}
    tokenizer = with_chat_template(tokenizer, add_bos=True)
    tokenizer.save(tmp_path / "saved")
    assert_as_in_transformers(tokenizer, transformers.AutoTokenizer.from_pretrained(tmp_path / "saved"))
    _, replies = ours(tokenizer, [user("the"), assistant("one"), user("hat"), assistant("ten")])
    end = "<|im_end|>" if name == "chatml" else "</s>"
    assert replies.replace(" ", "") == f"one{end}ten{end}"


PIECES = [
    "<|im_end|>",
    "<|im_start|>",
    "<|endoftext|>",
    "<|im_",
    "end|>",
    "\n",
    "é",
    "\U0010fffe257\U0010fffe",
]


@given(
    st.lists(st.lists(st.sampled_from(PIECES), min_size=1, max_size=5).map("".join), min_size=2, max_size=2)
)
def test_a_marker_within_a_message_stays_text(texts):
    tokenizer = with_chat_template(load_tokenizer("bytes"), add_bos=False)
    ids, replies = ours(tokenizer, [user(texts[0]), assistant(texts[1])])
    assert [one for one in ids if one > 255] == [257, 258, 257, 258]
    assert replies == texts[1].replace("\U0010fffe", "\ufffd") + "<|im_end|>"


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("{{ messages.__class__.__base__.__subclasses__() }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
        ("\n{% for %}", "error in line 2"),
    ],
)
def test_a_template_runs_in_a_sandbox_and_its_errors_are_told(source, message):
    tokenizer = load_tokenizer("bytes")
    tokenizer.chat_templates = {"default": source}
    with pytest.raises(UserError, match=message):
        ChatTemplate(tokenizer)
