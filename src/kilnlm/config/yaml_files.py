"""Configs as YAML files: a user's, a built-in recipe, or a run's."""

import json
from importlib import resources
from pathlib import Path
from typing import Any

import yaml

from kilnlm.config.keys import canonical, flatten, nest
from kilnlm.config.schema import FORMAT_VERSION, Config
from kilnlm.runtime.errors import UserError, did_you_mean
from kilnlm.runtime.files import write_text

MAX_BYTES = 4_000_000
MAX_DEPTH = 32
MAX_VALUES = 200_000


class _Reader:
    """Keeps scalars as text for the config's own types to parse: YAML would read `010` as 8 and `no` as False."""

    def __init__(self, origin: str) -> None:
        self.origin, self.values = origin, 0

    def refuse(self, node: yaml.Node, why: str) -> UserError:
        return UserError(f"{self.origin}, line {node.start_mark.line + 1}: {why}")

    def read(self, node: yaml.Node, depth: int = 0) -> Any:
        self.values += 1
        if depth > MAX_DEPTH or self.values > MAX_VALUES:
            raise self.refuse(
                node, f"a config may nest {MAX_DEPTH} deep and hold {MAX_VALUES} values. Shorten it."
            )
        if isinstance(node, yaml.ScalarNode):
            if node.tag.endswith(":null"):
                return None
            curly = node.style is None and node.value[:1] + node.value[-1:] in (
                "\u201c\u201d",
                "\u2018\u2019",
            )
            return node.value[1:-1] if curly else node.value
        if isinstance(node, yaml.SequenceNode):
            return [self.read(item, depth + 1) for item in node.value]
        merged: dict[str, Any] = {}
        own: dict[str, Any] = {}
        for key, item in node.value:
            name, value = str(self.read(key, depth + 1)).replace("-", "_"), self.read(item, depth + 1)
            if name == "<<" and isinstance(value, dict):
                merged |= value
            elif name in own:
                raise self.refuse(key, f"{name} is set twice. Keep one.")
            else:
                own[name] = value
        return merged | own


def parse_yaml(text: str, origin: str) -> Any:
    try:
        documents = [_Reader(origin).read(node) for node in yaml.compose_all(text, yaml.SafeLoader)]
    except RecursionError:
        raise UserError(f"{origin} nests deeper than {MAX_DEPTH} levels. Flatten it.") from None
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        problem = getattr(error, "problem", None) or getattr(error, "reason", "not YAML")
        mend = "Indent with spaces, not tabs." if "'\\t'" in problem else "Mend the YAML."
        raise UserError(f"{origin}{f', line {mark.line + 1}' if mark else ''}: {problem}. {mend}") from None
    documents = [document for document in documents if document is not None]
    if len(documents) > 1:
        raise UserError(f"{origin} holds {len(documents)} YAML documents. Remove the --- between them.")
    return documents[0] if documents else None


def _decoded(path: Path) -> str:
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise UserError(f"Cannot read the config {path}: {error.strerror}. Check the path.") from None
    if len(raw) > MAX_BYTES:
        raise UserError(f"{path} is too large for a config (over {MAX_BYTES} bytes). Data goes after --data.")
    try:
        return raw.decode(json.detect_encoding(raw))
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise UserError(f"{path}, line {line}: this is not UTF-8. Save the file as UTF-8.") from None


def recipes() -> dict[str, str]:
    """The text of each built-in recipe, by name."""
    files = sorted(resources.files("kilnlm.config").joinpath("recipes").iterdir(), key=lambda file: file.name)
    return {
        file.name.removesuffix(".yaml"): file.read_text("utf-8")
        for file in files
        if file.name.endswith(".yaml")
    }


def is_built_in(recipe: object) -> bool:
    return isinstance(recipe, str) and not Path(recipe).is_file() and recipe in recipes()


def read_keys(recipe: str | Path) -> dict[str, Any]:
    """The dotted keys of a built-in recipe or a YAML file."""
    path = Path(recipe).expanduser()
    if path.exists() and not path.is_dir():
        text = _decoded(path)
    elif (text := recipes().get(str(recipe), "")) == "":
        raise UserError(
            f"{recipe} is neither a YAML file nor a built-in recipe.{did_you_mean(str(recipe), recipes())} "
            "Data goes after --data, and `kilnlm resume` takes a run's folder."
        )
    # Text pasted from a page brings no-break spaces, and editors leave tabs at the ends of lines.
    tree = parse_yaml("\n".join(line.rstrip() for line in text.replace("\xa0", " ").split("\n")), str(recipe))
    if not isinstance(tree, dict):
        raise UserError(f"{recipe} holds no keys. A config has lines like `seed: 1`; data goes after --data.")
    return {canonical(key): value for key, value in flatten(tree).items()}


def as_yaml(tree: dict[str, Any]) -> str:
    """Unusual spaces and line ends are escaped, as reading would tidy them away."""
    text = yaml.safe_dump(tree, sort_keys=False, allow_unicode=True)
    return text if text.replace("\n", "").isprintable() else yaml.safe_dump(tree, sort_keys=False)


def write_config(path: Path, config: Config) -> None:
    values = config.values() | {"format_version": FORMAT_VERSION}
    order = {key: index for index, key in enumerate(Config.model_fields)}
    tree = dict(sorted(nest(values).items(), key=lambda item: order[item[0]]))
    write_text(path, as_yaml(tree))
