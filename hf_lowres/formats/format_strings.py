"""The directives of the format strings that gettext's flags declare, which `msgfmt -c` compares with the source's."""

import re
from collections.abc import Iterable

from hf_lowres.formats.rewrites import Rewrite, generate_code_numbers, keep_text
from hf_lowres.text.placeholders import find_placeholders

# Each pattern also matches a stray escape character, so that a translation cannot add one.
_WIDTH = r"(?:\*(?:\d+\$)?|\d*+)"
_PRINTF = (
    rf"%(?:\([^()]{{1,80}}\)|\d++\$)?[-+ #0'I]*+{_WIDTH}(?:\.{_WIDTH})?(?:<PRI\w+>|(?:hh|ll|[hlLqjzZt])?[A-Za-z@%])|%"
)
_BRACES = r"\{\{|\}\}|\{(?:[^{}]++|\{[^{}]*+\})*+\}|[{}]"
_PRINTF_LANGUAGES = "c objc python php perl awk tcl lua javascript ruby go elisp librep java-printf object-pascal"
_DIRECTIVES = {
    **dict.fromkeys(_PRINTF_LANGUAGES.split(), _PRINTF),
    **dict.fromkeys(["gcc-internal", "gfc-internal"], r"%[<>']|%[q+#]+[lw]*[A-Za-z]|" + _PRINTF),
    **dict.fromkeys(["python-brace", "perl-brace", "java", "csharp", "c++", "rust"], _BRACES),
    **dict.fromkeys(["qt", "qt-plural", "kde", "kde-kuit"], r"%L?(?:\d{1,2}|n)"),
    **dict.fromkeys(["smalltalk", "ycp"], r"%[1-9%]?"),
    **dict.fromkeys(["lisp", "scheme"], r"~[\d,:@]*+.?"),
    "boost": r"%\d++%|%\|[^|]{1,20}\||" + _PRINTF,
    "sh": r"\$\{\w++\}|\$[A-Za-z0-9_]*+",
    # Not a flag of gettext: the placeholders that stand for the arguments in a branch of an ICU message.
    "icu": r"\{[0-9]+\}",
}
# Directives that take the next argument, so that their order matters.
_SEQUENTIAL = re.compile(r"%(?!\d+\$|[(%m]|L?\d+%?$|L?n$).+|~.+|\{(?:[:!].*)?\}")
_ESCAPED_CHARACTERS = {"%%", "{{", "}}"}
_JAVA_CHOICE = re.compile(r"\{\s*+\d++\s*+,\s*+choice\s*+,")
_FLAGS_THAT_REQUIRE_ALL_ARGUMENTS = {"python-format", "lua-format", "ruby-format"}
_INTEGER = re.compile(
    r"%(?:\(\w+\)|\d+\$)?'?(?:(?:ll|[hljz])?[diu]|<PRI[du]\w+>)|%L?[n1](?![\w$]|\.\d)|\{(?:n|num|count)\}"
)


def _find_directives(text: str, flags: Iterable[str]) -> list[re.Match[str]]:
    languages = [flag.removeprefix("possible-").removesuffix("-format") for flag in flags if flag.endswith("-format")]
    patterns = dict.fromkeys(_DIRECTIVES[language] for language in languages if language in _DIRECTIVES)
    return list(re.finditer("|".join(patterns), text)) if patterns else []


def list_arguments(text: str, flags: Iterable[str]) -> tuple[list[str], list[str]]:
    """List the directives of a format string, so that compatible strings give equal results.

    Args:
        text (`str`): The format string.
        flags (`Iterable[str]`): The gettext flags of its entry, such as `c-format`.

    Returns:
        `tuple[list[str], list[str]]`: The directives that take arguments in order, and the others sorted.
    """
    directives = [match[0] for match in _find_directives(text, flags)]
    sequential = [directive for directive in directives if _SEQUENTIAL.fullmatch(directive)]
    return sequential, sorted(directive for directive in directives if not _SEQUENTIAL.fullmatch(directive))


def is_valid_plural_form(text: str, plural: str, flags: list[str]) -> bool:
    """Return whether a format string can be formatted with the arguments of another.

    "One file in %s" cannot stand in for "%d files in %s": it would print the count as a string.

    Args:
        text (`str`): The format string of one plural form.
        plural (`str`): The `msgid_plural` of its entry.
        flags (`list[str]`): The gettext flags of that entry.
    """
    directives, keyed_directives = list_arguments(text, flags)
    plural_directives, plural_keyed_directives = list_arguments(plural, flags)
    if not set(keyed_directives) - _ESCAPED_CHARACTERS <= set(plural_keyed_directives):
        return False
    # printf cannot skip a numbered argument, since it would not know its type.
    numbers = {int(number) for directive in keyed_directives for number in re.findall(r"(\d{1,9})\$", directive)}
    if numbers and max(numbers) != len(numbers):
        return False
    if _FLAGS_THAT_REQUIRE_ALL_ARGUMENTS.isdisjoint(flags):
        return directives == plural_directives[: len(directives)]
    return directives == plural_directives


def has_choice_format(text: str) -> bool:
    """Return whether `text` has a `{0,choice,...}` argument of Java, whose branches are not translated."""
    return _JAVA_CHOICE.search(text) is not None


def find_count_placeholder(text: str) -> str | None:
    """Return the placeholder of the count in the plural form `text`: its only integer directive, such as `%d`."""
    matches = _INTEGER.findall(text.replace("%%", ""))
    return matches[0] if len(matches) == 1 else None


def require_directives(text: str, flags: tuple[str, ...]) -> Rewrite:
    """Reject a translation that is not a compatible format string.

    Args:
        text (`str`): The format string.
        flags (`tuple[str, ...]`): The gettext flags of its entry.
    """
    # Java's MessageFormat reads a single apostrophe as the start of quoted text.
    doubles_apostrophes = "java-format" in flags and "'" not in text.replace("''", "")

    def restore(translation: str) -> str | None:
        if list_arguments(translation, flags) != list_arguments(text, flags):
            return None
        return translation.replace("'", "''") if doubles_apostrophes else translation

    return Rewrite(text.replace("''", "'") if doubles_apostrophes else text, restore)


def mask_directives(text: str, flags: tuple[str, ...], isolates: bool) -> Rewrite:
    """Replace with inline codes the directives that are not recognized as placeholders without `flags`.

    Args:
        text (`str`): The format string.
        flags (`tuple[str, ...]`): The gettext flags of its entry.
        isolates (`bool`):
            Whether to replace all directives, and to put them between tabs. The text between two directives is then
            translated separately, which guarantees their order.
    """
    directives = _find_directives(text, flags)
    if not directives:
        return keep_text(text)
    spans = {index: match.span() for match in find_placeholders(text) for index in range(*match.span())}
    numbers = generate_code_numbers(text)
    originals: dict[str, str] = {}
    parts = []
    position = 0
    for directive in directives:
        start, end = spans.get(directive.start(), (0, 0))
        is_protected = directive.end() <= end
        if is_protected and not (isolates and (start, end) == directive.span()):
            continue
        code = f"<x{next(numbers)}/>"
        originals[code] = directive[0]
        parts += [text[position : directive.start()], f"\t{code}\t" if isolates else code]
        position = directive.end()
    code_pattern = re.compile(r"\t?(<x\d+/>)\t?" if isolates else r"(<x\d+/>)")

    def restore(translation: str) -> str:
        return code_pattern.sub(lambda match: originals.get(match[1], match[0]), translation)

    return Rewrite("".join(parts) + text[position:], restore)
