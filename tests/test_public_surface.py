"""What was released keeps working. Additions pass; a removal, a rename or a changed default does not."""

import ast
import inspect
import json
import pkgutil
import re
import typing
from pathlib import Path

import pytest
import yaml

import kilnlm
from kilnlm.cli.main import run
from kilnlm.cli.parser import parse

RELEASED = yaml.safe_load(Path(__file__).with_name("public_surface.yaml").read_text("utf-8"))
PACKAGE = Path(kilnlm.__file__).parent
POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)


def each(mapping):
    return [pytest.param(name, value, id=name) for name, value in mapping.items()]


def same(one, other):
    """Stricter than `==`, under which False is 0."""
    return one == other and isinstance(one, bool) == isinstance(other, bool)


def assert_takes_released_calls(function, released_signature):
    released = inspect.signature(eval(f"lambda {released_signature[1:-1]}: None")).parameters
    current = inspect.signature(function).parameters
    for name, parameter in released.items():
        assert name in current, f"{name} is gone"
        assert current[name].kind == parameter.kind, f"{name} is passed in another way"
        assert same(current[name].default, parameter.default), f"{name} has another default"
        if parameter.kind in POSITIONAL:
            assert list(current).index(name) == list(released).index(name), f"{name} has moved"
    for name in current.keys() - released.keys():
        is_optional = current[name].default is not inspect.Parameter.empty or current[name].kind in VARIADIC
        assert is_optional, f"{name} is new, and has no default"


@pytest.mark.parametrize(("module", "names"), each(RELEASED["exported"]))
def test_exported_names(module, names):
    module = pkgutil.resolve_name(module)
    assert set(names) <= set(module.__all__)
    assert all(hasattr(module, name) for name in module.__all__)


@pytest.mark.parametrize(
    ("name", "signature"),
    each(
        {
            f"{module}:{name}": signature
            for module, functions in RELEASED["functions"].items()
            for name, signature in functions.items()
        }
    ),
)
def test_functions(name, signature):
    assert_takes_released_calls(pkgutil.resolve_name(name), signature)


def public_class(name):
    if name != "Documents":
        return getattr(kilnlm, name)
    documents_or_none = typing.get_type_hints(kilnlm.LanguageModel.forward)["documents"]
    return typing.get_args(documents_or_none)[0]


@pytest.mark.parametrize(("name", "released"), each(RELEASED["classes"]))
def test_classes(name, released):
    cls = public_class(name)
    assert issubclass(cls, pkgutil.resolve_name(released.get("base", "builtins.object")))
    if "fields" in released:
        assert_takes_released_calls(cls, released["fields"])
    for method, signature in released.get("methods", {}).items():
        assert_takes_released_calls(getattr(cls, method), signature)
    for attribute, default in released.get("attributes", {}).items():
        assert same(getattr(cls, attribute), default), attribute
    for attribute in released.get("properties", ()):
        assert isinstance(getattr(cls, attribute), property), attribute
    for attribute in released.get("annotations", ()):
        assert attribute in cls.__annotations__


@pytest.mark.parametrize(("name", "released"), each(RELEASED["errors"]))
def test_errors(name, released):
    error = getattr(kilnlm, name)
    assert issubclass(error, pkgutil.resolve_name(released["base"]))
    assert error.exit_status == released["exit_status"]


def test_a_saved_stop_is_not_caught_as_a_mistake():
    assert not issubclass(kilnlm.Stopped, kilnlm.UserError)
    assert not issubclass(kilnlm.UserError, kilnlm.Stopped)


def parsed(*words):
    arguments, config_words = parse([str(word) for word in words])
    assert not config_words, f"{config_words} is not the command's own"
    return vars(arguments)


@pytest.mark.parametrize(("verb", "released"), each(RELEASED["commands"]))
def test_commands(verb, released):
    shortest = [verb, *released.get("required", ())]
    defaults = parsed(*shortest)
    for words in released.get("positionals", ()):
        assert words[-1] in str(parsed(verb, *words))
    if released.get("config_keys"):
        assert parse([*shortest, "--train.steps", "1"])[1] == ["--train.steps", "1"]

    for option, facts in released.get("options", {}).items():
        is_flag = "choices" not in facts and "example" not in facts
        for value in facts.get("choices", [facts.get("example", True)]):
            given = parsed(*shortest, option) if is_flag else parsed(*shortest, option, value)
            # The name under which the parser keeps an option is not public, so go by what changed.
            changes = [(defaults[name], given[name]) for name in given if given[name] != defaults[name]]
            assert changes == ([] if value == facts["default"] else [(facts["default"], value)]), option


def test_recipes():
    assert set(RELEASED["recipes"]) <= set(kilnlm.recipes())


@pytest.mark.parametrize(("flag", "key"), each(RELEASED["nanomind_flags"]))
def test_nanomind_flags(flag, key):
    """Giving a flag beside its key is refused, in words that name the pair."""
    with pytest.raises(kilnlm.UserError, match=rf"--{flag}\b.* --{re.escape(key)}\. "):
        kilnlm.plan("nanomind", **{flag: "1", key: "1"})


@pytest.mark.parametrize(("short", "key"), each(RELEASED["short_keys"]))
def test_short_keys(short, key):
    assert list(kilnlm.Config(**{short: "a-path"}).given()) == [key]


@pytest.mark.parametrize("arch", RELEASED["architectures"])
def test_architectures(arch):
    assert kilnlm.Config(model={"arch": arch}).model.arch == arch


def documented_keys(capsys, arch):
    """The default and the kind of each key, as `kilnlm keys` prints them."""
    assert run(["keys"]) == 0
    keys = {}
    for section in capsys.readouterr().out.split("\n## "):
        title = section.partition("\n")[0]
        if title.startswith("model: ") and arch not in title.split():
            continue
        for key, default, kind in re.findall(r"^\| `(\S+)` \| `?(.*?)`? \| (\w+) \|", section, re.MULTILINE):
            keys[key] = (default, kind)
    return keys


def as_printed(default):
    if default in (None, []):
        return ""
    return default if isinstance(default, str) else json.dumps(default)


def config_with(arch, key, value):
    if key == "model.layer_types":
        value = [value]
    return kilnlm.Config(**{"model.arch": "llama" if arch == "all" else arch, key: value})


@pytest.mark.parametrize(("arch", "released"), each(RELEASED["config_keys"]))
def test_config_keys(arch, released, capsys):
    documented = documented_keys(capsys, arch)
    for key, facts in released.items():
        assert documented.get(key) == (as_printed(facts["default"]), facts["kind"]), key
        for choice in facts.get("choices", ()):
            assert config_with(arch, key, choice).given()[key] in (choice, [choice])


def test_an_empty_config_holds_the_released_defaults():
    values = kilnlm.Config().values()
    for key, facts in RELEASED["config_keys"]["all"].items():
        if not key.startswith(("data.train.N.", "model.rope_scaling.")):
            assert same(values[key], facts["default"]), key


def test_environment_variables():
    """Only the names are pinned here. What each one does is tested beside the code that reads it."""
    strings = {
        node.value
        for file in PACKAGE.rglob("*.py")
        for node in ast.walk(ast.parse(file.read_text("utf-8")))
        if isinstance(node, ast.Constant)
    }
    docs = "".join(page.read_text("utf-8") for page in (Path(__file__).parents[1] / "docs").glob("*.md"))
    environment = RELEASED["environment"]
    assert set(environment["read_by_kilnlm"]) <= strings
    for name in environment["read_by_kilnlm"] + environment["read_by_libraries_or_tests"]:
        assert name in docs
