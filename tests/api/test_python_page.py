import re
from pathlib import Path

PAGE = Path(__file__).parents[2] / "docs/python.md"


def test_the_examples_run(corpus, tmp_path, monkeypatch):
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes/notes.jsonl").write_bytes(corpus.read_bytes())
    monkeypatch.chdir(tmp_path)
    examples = re.findall(r"```python\n(.*?)```", PAGE.read_text("utf-8"), re.DOTALL)
    assert len(examples) == 5
    exec("\n".join(examples), {"__name__": "__main__"})
    assert len(list(tmp_path.glob("*/model/model.safetensors"))) == 7
