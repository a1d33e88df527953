"""Names, paths and labels stay as typed: 1E234, 007 and `no` are not read as numbers or flags.

Each is put in quotes before Hydra reads it, on the command line and in the user's YAML files.
"""

import contextlib
import json
from collections.abc import Iterator

import yaml
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException
from hydra.grammar.gen.OverrideLexer import (  # type: ignore[attr-defined]
    CommonTokenStream,
    InputStream,
    OverrideLexer,
)
from hydra.grammar.gen.OverrideParser import (  # type: ignore[attr-defined]
    OverrideParser,
    ParserRuleContext,
)
from omegaconf import DictConfig, OmegaConf

from gradbound.config.keys import FRAMES, GROUPS, ONLY

NAMES_AND_PATHS = (
    *("dataset.name", "dataset.path", "dataset.test_path", "model.name", "model.weights"),
    *("output_dir", "data_dir", "hydra.run.dir", "hydra.sweep.dir", "hydra.job.name"),
)
# Texts for our data readers. The user's own Dataset may take a number under the same name.
READER_TEXTS = tuple(
    f"dataset.{key}" for key in ("label", "ignore", "splits", "separator", "encoding")
)
TEXTS = (*NAMES_AND_PATHS, *READER_TEXTS, "posterior.independent", *GROUPS, *FRAMES)
# Keys of a file that hold settings, and are no part of their names.
HOLDERS = (*FRAMES, ONLY, "shared", "cases", "each", "rules", "when", "set")

# Where a value starts and ends in a text, and what to write there.
Replacement = tuple[int, int, str]


def _text_unless_custom(text: str, value: object, _root_: DictConfig) -> object:
    return value if OmegaConf.select(_root_, "dataset.source") == "custom" else text


OmegaConf.register_new_resolver("as_typed", _text_unless_custom, replace=True)


def _setting(key: str) -> str:
    holder, _, rest = key.partition(".")
    return _setting(rest) if rest and holder in HOLDERS else key


def _kept(key: str, text: str, value: object) -> str:
    return f"${{as_typed:'{text}',{value}}}" if _setting(key) in READER_TEXTS else text


def _replaced(text: str, replacements: Iterator[Replacement]) -> str:
    for start, end, new in sorted(replacements, reverse=True):
        text = text[:start] + new + text[end:]
    return text


def quoted(text: str) -> str:
    """As one value in Hydra's grammar."""
    return QuotedString(text, Quote.single).with_quotes()


def _in_override(node: ParserRuleContext, key: str) -> Iterator[Replacement]:
    if isinstance(node, OverrideParser.FunctionContext) and node.start.text != "choice":
        return
    if isinstance(node, OverrideParser.DictKeyValuePairContext):
        key += "." + node.dictKey().getText().strip()
    if isinstance(node, OverrideParser.PrimitiveContext) and _setting(key) in TEXTS:
        text = node.getText().strip()
        value = OverridesParser.create().parse_rule(node.getText(), "primitive")
        if isinstance(value, int | float):
            yield node.start.start, node.stop.stop + 1, quoted(_kept(key, text, value))
    for child in node.getChildren(lambda child: isinstance(child, ParserRuleContext)):
        yield from _in_override(child, key)


def keep_texts_in_override(argument: str) -> str:
    """The same `key=value`, with quotes round each text that Hydra would change or refuse."""
    prefixed, equals, value = argument.partition("=")
    key = prefixed.lstrip("+")
    may_quote = _setting(key) in TEXTS and value[:1] not in ("", "'", '"') and value != "null"
    if may_quote and _setting(key) in NAMES_AND_PATHS and "," not in value:
        return f"{prefixed}={quoted(value)}"
    try:
        OverridesParser.create().parse_override(argument)
    except HydraException:
        if not (equals and may_quote) or value[0] == "{":
            return argument
        # Outside quotes, Hydra's grammar refuses letters such as é, brackets and semicolons.
        is_list = value[0] + value[-1] == "[]"
        members = [value] if value == "," else (value[1:-1] if is_list else value).split(",")
        texts = ",".join(quoted(member.strip() or member) for member in members)
        return f"{prefixed}=[{texts}]" if is_list else f"{prefixed}={texts}"
    tree = OverrideParser(CommonTokenStream(OverrideLexer(InputStream(argument)))).override()
    return _replaced(argument, _in_override(tree, key))


def _in_yaml(node: yaml.Node | None, key: str, seen: set[int]) -> Iterator[Replacement]:
    if id(node) in seen:  # An alias.
        return
    seen.add(id(node))
    if isinstance(node, yaml.MappingNode):
        for name, value in node.value:
            yield from _in_yaml(value, f"{key}.{name.value}".lstrip("."), seen)
    elif isinstance(node, yaml.SequenceNode):
        for member in node.value:
            yield from _in_yaml(member, key, seen)
    elif isinstance(node, yaml.ScalarNode) and not node.style and _setting(key) in TEXTS:
        with contextlib.suppress(yaml.YAMLError):
            value = OmegaConf.to_container(OmegaConf.create(f"- {node.value}"))
            if isinstance(value, list) and isinstance(value[0], int | float):
                end = node.end_mark.index
                yield end - len(node.value), end, json.dumps(_kept(key, node.value, value[0]))


def keep_texts_in_yaml(text: str, package: str) -> str:
    """The same file, with such texts in quotes. Its keys lie under `package`, such as "model"."""
    return _replaced(text, _in_yaml(yaml.compose(text, yaml.SafeLoader), package, set()))
