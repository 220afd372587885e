"""Export for Ollama: a GGUF file, and the Modelfile from which `ollama create` makes a model of it."""

import json
import re
from pathlib import Path

from kilnlm.exporters.gguf import export_gguf
from kilnlm.runs.saved_model import SavedModel
from kilnlm.runtime import notices
from kilnlm.runtime.files import atomic_folder, write_text
from kilnlm.tokenizers import Tokenizer
from kilnlm.tokenizers.chat_template import ChatTemplate, Message, TemplateRefusal, has_chat_template

MODELFILE = "Modelfile"
_GGUF_FILE = "model.gguf"
_SLOT = "\ufdd0"  # a noncharacter, in place of a message


def export_ollama(source: SavedModel, to: Path, dtype: str) -> None:
    with atomic_folder(to) as draft:
        export_gguf(source, draft / _GGUF_FILE, dtype, name=to.name)
        assert source.tokenizer is not None
        write_text(draft / MODELFILE, _make_modelfile(source, source.tokenizer))


def _make_modelfile(source: SavedModel, tokenizer: Tokenizer) -> str:
    go_template, stop_ids = "{{ .Prompt }}", source.stop_ids
    if has_chat_template(tokenizer):
        template = ChatTemplate(tokenizer)
        adds_bos = source.marks == "bos_eos" and tokenizer.bos_id is not None
        bos = tokenizer.decode([tokenizer.bos_id or 0], special=True) if adds_bos else ""
        go_template, stop_ids = _as_go_template(template, bos), [*stop_ids, *template.end_ids]
    stops = dict.fromkeys(tokenizer.decode([token_id], special=True) for token_id in stop_ids)
    lines = [
        f"FROM ./{_GGUF_FILE}",
        f'TEMPLATE """{go_template}"""',
        # A stop string has no escapes. Ollama stops at the GGUF's ids too.
        *(f'PARAMETER stop "{stop}"' for stop in stops if re.fullmatch(r'[^"\s]+', stop)),
        f"PARAMETER num_ctx {source.context_length}",
        "PARAMETER repeat_penalty 1",  # Ollama's 1.1 would change even greedy replies
    ]
    return "\n".join(lines) + "\n"


def _as_go_template(template: ChatTemplate, bos: str) -> str:
    """Ollama has Go's templates. This one has the text that the Jinja template puts between messages.

    `bos` is left out, as Ollama adds it.
    """

    def between(*roles: str) -> list[str]:
        return (
            template.text([Message(role, _SLOT) for role in roles], prompt=True)
            .removeprefix(bos)
            .split(_SLOT)
        )

    turns = between("user", "assistant", "user")
    opening, after_user, after_reply = [*turns, "", ""][:3]
    try:
        with_system = between("system", "user", "assistant", "user")
    except TemplateRefusal:  # it has no system role
        with_system = [opening, "\n\n", *turns[1:]]
    before_system, after_system = [*with_system, ""][:2]
    is_regular = turns[3:] == [after_user] and with_system[2:] == turns[1:]
    if not is_regular or between("user") != [opening, after_user]:
        notices.warn(
            "The chat template treats turns unalike, which the Modelfile's cannot. Ollama's replies may differ; "
            "llama.cpp's llama-server uses the template itself."
        )
    return (
        f"{{{{ if .System }}}}{_literal(before_system)}{{{{ .System }}}}{_literal(after_system)}"
        f"{{{{ else }}}}{_literal(opening)}{{{{ end }}}}{{{{ range .Messages }}}}"
        f'{{{{ if eq .Role "user" }}}}{{{{ .Content }}}}{_literal(after_user)}'
        f'{{{{ else if eq .Role "assistant" }}}}{{{{ .Content }}}}{_literal(after_reply)}'
        "{{ end }}{{ end }}"
    )


def _literal(text: str) -> str:
    """As a string constant, so that nothing in it is read as a template or ends the Modelfile's quotation."""
    return f"{{{{ {json.dumps(text, ensure_ascii=False)} }}}}" if text else ""
