"""Configs as YAML files: a user's, a built-in recipe, or a run's."""

import json
import os
import re
from importlib import resources
from pathlib import Path
from typing import Any

import yaml

from kilnlm.config.data import FIRST_PIPELINE_VERSION
from kilnlm.config.keys import MAX_DEPTH, SOURCE_KEYS, as_path_sources, dotted_items, nest, quoted
from kilnlm.config.schema import FORMAT_VERSION, Config
from kilnlm.runtime.errors import UserError, did_you_mean
from kilnlm.runtime.files import write_text

# Far beyond any real config. They stop a data file that was given by mistake, and aliases that expand without end.
MAX_BYTES = 4_000_000
MAX_VALUES = 200_000

_CURLY_QUOTES = (("\u201c", "\u201d"), ("\u2018", "\u2019"))
_NO_BREAK_SPACE = "\xa0"
_MERGE_KEY = "<<"
_STANDARD_TAG_PREFIX = "tag:yaml.org,2002:"
_MARKDOWN_FENCE = re.compile(r"^```\w*$", re.MULTILINE)  # no line of YAML can start so

# libyaml is many times faster. PyYAML's own parser words its errors better, and alone takes a lone surrogate,
# which is how Python holds a file name that is not UTF-8.
_MIN_CHARS_FOR_LIBYAML = 20_000
_SURROGATE = re.compile(r"[\ud800-\udfff]|\\u[dD][89a-fA-F]")


class _NodeConverter:
    """Turns YAML nodes into dicts, lists and text, for the config's own types to parse.

    `yaml.safe_load` would read `010` as 8 and `no` as False, and let the last of two equal keys win in silence.
    """

    def __init__(self, origin: str) -> None:
        self.origin = origin
        self.value_count = 0
        self.char_count = 0

    def convert(self, node: yaml.Node, depth: int = 0) -> Any:
        # Counted again here, as an alias stands for all that its anchor holds.
        self.value_count += 1
        self.char_count += len(node.value)
        if depth > MAX_DEPTH or self.value_count > MAX_VALUES or self.char_count > MAX_BYTES:
            raise _past_the_limits(self.origin, node.start_mark)
        if not node.tag.startswith(_STANDARD_TAG_PREFIX):
            raise self._error_at(node, f"kilnlm does not know the tag {node.tag}. Write the value out.")
        if isinstance(node, yaml.ScalarNode):
            return self._convert_scalar(node)
        if isinstance(node, yaml.SequenceNode):
            return [self.convert(item, depth + 1) for item in node.value]
        return self._convert_mapping(node, depth)

    def _convert_scalar(self, node: yaml.ScalarNode) -> str | None:
        if node.tag.endswith(":null"):
            return None
        text: str = node.value
        is_unquoted = not node.style
        if is_unquoted and (text[:1], text[-1:]) in _CURLY_QUOTES:  # a word processor's quotes
            return text[1:-1]
        # JSON escapes an emoji as a surrogate pair, which PyYAML leaves in halves.
        return text.encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass")

    def _convert_mapping(self, node: yaml.Node, depth: int) -> dict[str, Any]:
        merged: dict[str, Any] = {}
        own: dict[str, Any] = {}
        for key_node, value_node in node.value:
            name = str(self.convert(key_node, depth + 1)).replace("-", "_")
            value = self.convert(value_node, depth + 1)
            if name == _MERGE_KEY and isinstance(value, dict):
                merged |= value
            elif name in own:
                raise self._error_at(key_node, f"{name} is set twice. Keep one.")
            else:
                own[name] = value
        return merged | own

    def _error_at(self, node: yaml.Node, problem: str) -> UserError:
        return UserError(f"{self.origin}, line {node.start_mark.line + 1}: {problem}")


def _past_the_limits(origin: str, mark: Any) -> UserError:
    return UserError(
        f"{origin}, line {mark.line + 1}: a config may nest {MAX_DEPTH} deep, and hold {MAX_VALUES:,} values and "
        f"{MAX_BYTES:,} characters. Shorten it."
    )


def _check_limits(text: str, loader: Any, origin: str) -> None:
    """On the parser's events, so that no more is read than the limits allow, and nothing recurses."""
    depth = value_count = 0
    for event in yaml.parse(text, loader):
        value_count += isinstance(event, yaml.NodeEvent)
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        if depth > MAX_DEPTH or value_count > MAX_VALUES:
            raise _past_the_limits(origin, event.start_mark)


def parse_yaml(text: str, origin: str) -> Any:
    """One YAML document, with its scalars left as text. `origin` names the file or the option in messages."""
    use_libyaml = yaml.__with_libyaml__ and len(text) > _MIN_CHARS_FOR_LIBYAML and not _SURROGATE.search(text)
    loader = yaml.CSafeLoader if use_libyaml else yaml.SafeLoader
    converter = _NodeConverter(origin)
    try:
        _check_limits(text, loader, origin)
        documents = [converter.convert(node) for node in yaml.compose_all(text, loader)]
    except (
        yaml.YAMLError,
        ValueError,
        OverflowError,
    ) as error:  # the last two for an escape such as \UFFFFFFFF
        raise _explain_syntax_error(error, origin) from None
    documents = [document for document in documents if document is not None]
    if len(documents) > 1:
        raise UserError(f"{origin} holds {len(documents)} YAML documents. Remove the --- between them.")
    return documents[0] if documents else None


def _explain_syntax_error(error: Exception, origin: str) -> UserError:
    # The parser's errors have a `problem` and its place; that for a forbidden character has a `reason`.
    problem = getattr(error, "problem", None) or getattr(error, "reason", "not YAML")
    mark = getattr(error, "problem_mark", None)
    place = f"{origin}, line {mark.line + 1}" if mark else origin
    advice = "Indent with spaces, not tabs." if repr("\t") in problem else "Fix the YAML."
    return UserError(f"{place}: {problem}. {advice}")


def _read_config_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise UserError(f"Cannot read the config {path}: {error.strerror}. Check the path.") from None
    if len(raw) > MAX_BYTES:
        raise UserError(f"{path} is too large for a config (over {MAX_BYTES} bytes). Data goes after --data.")
    try:
        # YAML allows UTF-8, -16 and -32, as JSON does. PyYAML's own decoding lacks UTF-32, and needs a BOM.
        return raw.decode(json.detect_encoding(raw))
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise UserError(f"{path}, line {line}: this is not UTF-8. Save the file as UTF-8.") from None


def _tidy_pasted_text(text: str) -> str:
    """A web page or a chat brings no-break spaces and a fence, and editors leave tabs at the ends of lines."""
    lines = text.replace(_NO_BREAK_SPACE, " ").split("\n")
    return _MARKDOWN_FENCE.sub("", "\n".join(line.rstrip() for line in lines))


def recipes() -> dict[str, str]:
    """The text of each built-in recipe, by name."""
    folder = resources.files("kilnlm.config").joinpath("recipes")
    return {
        file.name.removesuffix(".yaml"): file.read_text("utf-8")
        for file in sorted(folder.iterdir(), key=lambda file: file.name)
        if file.name.endswith(".yaml")
    }


def is_built_in(recipe: object) -> bool:
    """Whether this names a built-in recipe. A file of the same name comes first."""
    return isinstance(recipe, str) and recipe in recipes() and not Path(recipe).is_file()


def read_keys(recipe: str | Path) -> dict[str, Any]:
    """The dotted keys of a YAML file or a built-in recipe."""
    name = str(recipe)
    path = os.path.expanduser(name)  # noqa: PTH111 - pathlib raises for an unknown user, or a long name
    if os.path.exists(path) and not Path(path).is_dir():  # noqa: PTH110 - `is_file` would refuse a pipe
        text = _read_config_text(Path(path))
    elif name in recipes():
        text = recipes()[name]
    else:
        raise UserError(
            f"{name} is neither a YAML file nor a built-in recipe.{did_you_mean(name, recipes())} "
            "Data goes after --data, and `kilnlm resume` takes a run's folder."
        )
    tree = parse_yaml(_tidy_pasted_text(text), name)
    if not isinstance(tree, dict):
        raise UserError(f"{name} holds no keys. A config has lines like `seed: 1`; data goes after --data.")
    keys: dict[str, Any] = {}
    for key, value in dotted_items(tree):
        if key in SOURCE_KEYS:
            value = as_path_sources(value)
        if keys.get(key) is not None and value not in (None, keys[key]):
            raise UserError(f"{name} sets {key} twice, to {quoted(keys[key])} and {quoted(value)}. Keep one.")
        if keys.get(key) is None:
            keys[key] = value
    return keys


def read_stored_config(path: Path) -> Config:
    """The `config.yaml` of a run or a checkpoint."""
    return Config(**{"data.pipeline_version": FIRST_PIPELINE_VERSION} | read_keys(path))


def as_yaml(tree: dict[str, Any]) -> str:
    """YAML that `read_keys` reads back exactly."""
    text = yaml.safe_dump(tree, sort_keys=False, allow_unicode=True)
    has_curly_quotes = any(opening in text for opening, _ in _CURLY_QUOTES)
    if text.replace("\n", "").isprintable() and not has_curly_quotes:
        return text
    # Reading would tidy those quotes, and unusual spaces and line ends, away. So escape all that is not ASCII.
    return yaml.safe_dump(tree, sort_keys=False)


def write_config(path: Path, config: Config) -> None:
    """Write every key, with the sections in the order of `Config`."""
    tree = nest(config.values() | {"format_version": FORMAT_VERSION})
    ordered = {name: tree[name] for name in Config.model_fields if name in tree}
    write_text(path, as_yaml(ordered))
