"""Reads Accelerate's YAML file, with PyYAML as Accelerate itself does."""

import itertools
import os
from collections.abc import Iterable
from typing import Any

import yaml

from zero_core.adapter import deepspeed_files


class _Loader(yaml.CSafeLoader):
    """PyYAML's fast safe loader, with the limits and the rule for keys that DeepSpeed's JSON files have."""

    depth = 0

    # The parser calls these two around each node. It recurses in C, so a deep file would otherwise crash Python.
    def descend_resolver(self, parent: Any, index: Any) -> None:
        self.depth += 1
        if self.depth > 100:
            raise RecursionError

    def ascend_resolver(self) -> None:
        self.depth -= 1

    def construct_document(self, node: yaml.Node) -> Any:
        # Comparing two values, below, would expand their aliases.
        deepspeed_files.check_depth(node, "it", _inner_nodes)
        return super().construct_document(node)

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        return deepspeed_files.unique_keys(self.construct_pairs(node, deep=True), "it")


def _inner_nodes(node: yaml.Node) -> Iterable[yaml.Node]:
    if isinstance(node, yaml.MappingNode):
        return itertools.chain.from_iterable(node.value)
    if isinstance(node, yaml.SequenceNode):
        return node.value
    return ()


def _construct_int(loader: _Loader, node: Any) -> int:
    """Python refuses to print a number of over 4,300 digits, so no later error could show a longer one."""
    if len(node.value) > 2000:
        raise ValueError(f"the number in line {node.start_mark.line + 1} is too long.")
    return loader.construct_yaml_int(node)


_Loader.add_constructor("tag:yaml.org,2002:int", _construct_int)


def read_yaml(path: str | os.PathLike) -> dict[str, Any]:
    """Keys come back in lower case."""
    text = deepspeed_files.read_text(path)
    try:
        tree = yaml.load(text, _Loader)
    except RecursionError:
        raise ValueError(f"{path} is nested too deeply for a settings file.") from None
    except (yaml.YAMLError, ValueError, LookupError, AttributeError, OverflowError) as error:
        # PyYAML's converters raise whatever they run into, as for the date 2001-13-45.
        raise ValueError(f"{path} is not valid YAML: {error}") from None
    if not isinstance(tree, dict) or not isinstance(tree.get("deepspeed_config") or {}, dict):
        raise ValueError(
            f"{path} must hold lines of `key: value`, with the ZeRO settings indented under deepspeed_config."
        )
    return tree
