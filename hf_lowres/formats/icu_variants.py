"""Expanding an ICU message into whole sentences, one for each combination of the target language's branches."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

from hf_lowres.formats.locales import Locales
from hf_lowres.text.icu import (
    MAX_NESTING_DEPTH,
    Argument,
    Count,
    IcuError,
    Node,
    Selector,
    merge_text_nodes,
    parse_message,
    serialize_message,
)
from hf_lowres.text.placeholders import find_placeholders
from hf_lowres.text.plurals import choose_source_category, get_plural_categories

# Selectors in sequence multiply. The variants may total this many characters, plus a multiple of the message's length.
MAX_EXPANSION_CHARACTERS = 100_000
MAX_EXPANSION_FACTOR = 10

_ARGUMENT_PLACEHOLDER = re.compile(r"\{([0-9]+)\}")
_EXACT_KEY = re.compile(r"=([0-9]{1,9})")

Samples = dict[Count, tuple[int, ...]]
AdaptedBranches = dict[str, tuple[list[Node], tuple[int, ...]]]


@dataclass
class Variant:
    """The text that one combination of branches produces.

    Attributes:
        text (`str`): With `{0}`, `{1}`, ... for `arguments`.
        arguments (`list[Node]`): The nodes that are not translated.
        count_samples (`tuple[tuple[str, tuple[int, ...]], ...]`): As in `Message`.
    """

    text: str
    arguments: list[Node]
    count_samples: tuple[tuple[str, tuple[int, ...]], ...]


def _is_count(node: Node, count: Count) -> bool:
    if isinstance(node, Argument) and not count.offset:
        return "".join(node.source.split()) in (f"{{{count.name}}}", f"{{{count.name},number}}")
    return node == count


def _count_values(nodes: list[Node]) -> int:
    """Count the run-time values that a branch shows, in its first variant."""
    total = 0
    for node in nodes:
        if isinstance(node, Selector):
            total += _count_values(next(iter(node.branches.values())))
        else:
            total += len(find_placeholders(node)) if isinstance(node, str) else 1
    return total


def _adapt_branches(selector: Selector, locales: Locales) -> AdaptedBranches:
    """Map each key that the target language needs to the branch to translate, and to numbers that select it."""
    branches = selector.branches
    is_ordinal = selector.kind == "selectordinal"
    target_categories = get_plural_categories(locales.target_tag, is_ordinal)
    if selector.kind == "select" or target_categories is None:
        return {key: (nodes, ()) for key, nodes in branches.items()}
    source_categories = get_plural_categories(locales.direction.src, is_ordinal) or {"one": (1,)}
    source_keys = {n: key for key, numbers in source_categories.items() if key in branches for n in numbers}
    other_branch = branches.get("other", list(branches.values())[-1])
    singular_branch = branches.get(source_keys.get(1, "other"), other_branch)
    singular_has_count = _count_values(singular_branch) >= _count_values(other_branch)

    adapted: AdaptedBranches = {}
    # An exact key is compared with the value itself, and a category with the value minus the offset.
    exact_branches = {}
    for key, nodes in branches.items():
        if match := _EXACT_KEY.fullmatch(key):
            exact_branches[int(match[1]) - selector.offset] = nodes
        if key.startswith("="):
            adapted[key] = (nodes, ())
    if not singular_has_count and 1 not in exact_branches and (1,) not in target_categories.values():
        # "One file" is wrong in a category that also serves 21 or 0.
        adapted[f"={1 + selector.offset}"] = (singular_branch, ())
        exact_branches[1] = singular_branch
    for category, all_numbers in target_categories.items():
        numbers = [n for n in all_numbers if n not in exact_branches]
        if all_numbers and not numbers:
            is_in_source = source_keys.get(all_numbers[0]) == category
            adapted[category] = (branches[category] if is_in_source else exact_branches[all_numbers[0]], all_numbers)
        else:
            key, samples = choose_source_category(numbers, lambda n: source_keys.get(n, "other"), singular_has_count)
            adapted[category] = (branches.get(key, other_branch), samples)
    return adapted


class IcuTemplate:
    """An ICU message whose selectors are moved to the outside, so that each innermost branch is a whole text.

    Args:
        text (`str`): The message.
        locales (`Locales`): Their plural rules decide the branches.

    Attributes:
        variants (`list[Variant]`): The innermost branches, in order.

    Raises:
        `IcuError`: If `text` is invalid or expands beyond the limits.
    """

    def __init__(self, text: str, locales: Locales) -> None:
        self.variants: list[Variant] = []
        self._locales = locales
        # By the id of a selector, which is reached once for each variant of the selectors before it.
        self._adapted_branches: dict[int, AdaptedBranches] = {}
        self._remaining_characters = MAX_EXPANSION_CHARACTERS + MAX_EXPANSION_FACTOR * len(text)
        stripped = text.strip()
        self._leading_whitespace, _, self._trailing_whitespace = text.partition(stripped)
        self._root = self._expand(parse_message(stripped), {}, 0)

    def _expand(self, nodes: list[Node], samples: Samples, depth: int) -> list[Node]:
        """Return a list of one selector, or an empty list for a variant."""
        index = next((i for i, node in enumerate(nodes) if isinstance(node, Selector)), None)
        if index is None:
            self._add_variant(merge_text_nodes(nodes), samples)
            return []
        if depth == MAX_NESTING_DEPTH:
            raise IcuError(f"more than {MAX_NESTING_DEPTH} selectors are nested or in sequence")
        selector = nodes[index]
        assert isinstance(selector, Selector)
        self._consume_budget(len(nodes) + len(selector.branches))
        if id(selector) not in self._adapted_branches:
            self._adapted_branches[id(selector)] = _adapt_branches(selector, self._locales)
        branches = {}
        for key, (branch, numbers) in self._adapted_branches[id(selector)].items():
            self._consume_budget(len(key) + len(selector.name) + len(branch))
            branch_samples = {**samples, selector.count: numbers} if selector.count else samples
            branches[key] = self._expand([*nodes[:index], *branch, *nodes[index + 1 :]], branch_samples, depth + 1)
        return [replace(selector, branches=branches)]

    def _consume_budget(self, character_count: int) -> None:
        self._remaining_characters -= character_count
        if self._remaining_characters < 0:
            raise IcuError("its selectors have too many combinations")

    def _add_variant(self, nodes: list[Node], samples: Samples) -> None:
        parts = []
        arguments: list[Node] = []
        count_samples = {}
        for node in nodes:
            if isinstance(node, str):
                self._consume_budget(len(node))
                parts.append(node)
                continue
            self._consume_budget(len(serialize_message([node])))
            parts.append(f"{{{len(arguments)}}}")
            arguments.append(node)
            for count, numbers in samples.items():
                if _is_count(node, count):
                    count_samples[count] = (parts[-1], numbers)
        self.variants.append(Variant("".join(parts), arguments, tuple(count_samples.values())))

    def assemble(self, translations: list[str]) -> str:
        """Return the translated message, given one of `translations` for each variant, with the same placeholders."""
        message = serialize_message(self._fill(self._root, zip(self.variants, translations, strict=True)))
        return self._leading_whitespace + message + self._trailing_whitespace

    def _fill(self, nodes: list[Node], translated_variants: Iterator[tuple[Variant, str]]) -> list[Node]:
        if nodes and isinstance(selector := nodes[0], Selector):
            branches = {key: self._fill(branch, translated_variants) for key, branch in selector.branches.items()}
            return [replace(selector, branches=branches)]
        variant, translation = next(translated_variants)
        if "'<" not in variant.text:
            # FormatJS reads an ASCII apostrophe before a tag as the start of quoted text, and other libraries do not.
            translation = translation.replace("'<", "’<")
        parts = _ARGUMENT_PLACEHOLDER.split(translation)
        return [variant.arguments[int(part)] if index % 2 else part for index, part in enumerate(parts)]
