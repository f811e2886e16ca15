"""Language codes, normalized to the shortest equivalent BCP 47 tag."""

import re
from collections.abc import Iterable
from functools import cache
from typing import NamedTuple

import langcodes

from hf_lowres.errors import UserError

# Scripts that put no space between words or sentences.
_UNSPACED_SCRIPTS = {"Hans", "Hant", "Hani", "Jpan", "Thai", "Laoo", "Khmr", "Mymr", "Tibt"}
_GETTEXT_SCRIPTS = {"latin": "Latn", "cyrillic": "Cyrl", "arabic": "Arab", "devanagari": "Deva"}


class Direction(NamedTuple):
    """A translation direction, as normalized source and target language codes."""

    src: str
    tgt: str

    @classmethod
    def from_names(cls, src: str, tgt: str) -> "Direction":
        return cls(normalize_language(src), normalize_language(tgt))

    @property
    def reversed(self) -> "Direction":
        return Direction(self.tgt, self.src)

    def __str__(self) -> str:
        return f"{self.src}-{self.tgt}"


def normalize_language(name: str) -> str:
    """Return the normalized code for a language code or name, or raise `UserError`.

    `de`, `deu`, `de_DE`, `deu_Latn` and `German` all give `de`; `de_CH` gives `de-CH`, and `zh_TW` gives `zh-Hant`.
    """
    code = parse_language(name)
    if code is None:
        raise UserError(
            f"Unknown language '{name}'. Give an ISO 639 code such as de, deu or de_DE, or a name such as German. "
            "For a language that has no code, use one from qaa to qtz."
        )
    return code


@cache
def parse_language(name: str) -> str | None:
    """Return the normalized code for a language code or name, or `None` if it is unknown."""
    name = name.strip()
    if not 2 <= len(name) <= 60:
        return None
    if name.isascii() and langcodes.tag_is_valid(name):
        tag = langcodes.get(name)
    else:
        try:
            tag = langcodes.find(name)
        except LookupError:
            return None
    tag = tag.prefer_macrolanguage()
    if not tag.language:
        return None
    default_script = langcodes.Language.make(tag.language).maximize().script
    inferred_script = tag.maximize().script
    script = inferred_script if inferred_script != default_script else None
    default_territory = langcodes.Language.make(tag.language, script=script).maximize().territory
    territory = None if tag.territory == default_territory else _get_explicit_region(tag)
    return str(langcodes.Language.make(tag.language, script=script, territory=territory))


def get_locale_tag(name: str) -> str:
    """Return the BCP 47 tag for file metadata. Unlike `normalize_language`, it keeps a default region (`pt_BR`)."""
    code = normalize_language(name)
    region = get_region(name)
    if region is None:
        return code
    regional_tag = langcodes.Language.make(get_base_language(code), territory=region)
    if regional_tag.maximize().script == get_script(code):
        return str(regional_tag)
    return str(langcodes.Language.make(get_base_language(code), script=get_script(code), territory=region))


def get_region(name: str) -> str | None:
    """Return the region that a language code names explicitly, such as `BR` for `pt_BR`."""
    name = name.strip()
    if not name.isascii() or not langcodes.tag_is_valid(name):
        return None
    return _get_explicit_region(langcodes.get(name))


def _get_explicit_region(tag: langcodes.Language) -> str | None:
    # mBART writes XX for "any territory", and AR for Arabic's.
    return None if tag.territory == "XX" or (tag.language, tag.territory) == ("ar", "AR") else tag.territory


def to_gettext_locale(tag: str) -> str:
    """Return a BCP 47 `tag` in gettext's notation: `pt_BR`, `zh_TW`, `sr@latin`."""
    parsed = langcodes.get(tag)
    region = parsed.territory or (
        {"Hans": "CN", "Hant": "TW"}.get(get_script(tag) or "") if get_base_language(tag) == "zh" else None
    )
    name = f"{get_base_language(tag)}_{region}" if region else get_base_language(tag)
    if not parsed.script or get_script(name) == parsed.script:
        return name
    modifier = next((key for key, value in _GETTEXT_SCRIPTS.items() if value == parsed.script), None)
    return f"{name}@{modifier}" if modifier else tag.replace("-", "_")


def from_gettext_locale(name: str) -> str:
    """Return a gettext locale `name`, such as `sr_RS@latin` or `de_DE.UTF-8`, in a form for `parse_language`."""
    code, _, modifier = name.partition("@")
    language_code, *subtags = code.split(".")[0].split("_")
    if modifier in _GETTEXT_SCRIPTS:
        subtags.insert(0, _GETTEXT_SCRIPTS[modifier])
    return "_".join([language_code, *subtags])


def find_direction_in_name(name: str) -> Direction | None:
    """Return the direction in a file name such as `train.en-de.tsv`, if it has one."""
    for match in re.finditer(r"(?<![A-Za-z])(?=([a-z]{2,3})[-_2]([a-z]{2,3})(?![A-Za-z]))", name):
        if (src := parse_language(match[1])) and (tgt := parse_language(match[2])):
            return Direction(src, tgt)
    return None


def get_base_language(code: str) -> str:
    """Return the primary language subtag: `zh` for `zh-Hant`."""
    return code.split("-")[0]


def find_closest_languages(code: str, names: Iterable[str]) -> list[str]:
    """Return the `names` that match `code` best: the same variety, or else the same language in the same script."""
    codes_by_name = {name: parsed_code for name in names if (parsed_code := parse_language(name))}
    for is_match in (
        lambda other: other == code,
        lambda other: other == get_base_language(code) and get_script(other) == get_script(code),
        lambda other: get_base_language(other) == get_base_language(code) and get_script(other) == get_script(code),
        # A code without a script subtag matches any script, such as NLLB's hch_Latn.
        lambda other: get_base_language(other) == code,
        lambda other: {get_base_language(other), get_base_language(code)} == {"nb", "no"},
    ):
        if matches := [name for name, parsed_code in codes_by_name.items() if is_match(parsed_code)]:
            return matches
    return []


def find_same_script_languages(code: str, names: Iterable[str]) -> list[str]:
    """Restrict `find_closest_languages` to the script of `code`, so that two Chinese scripts are never mixed."""
    matches = find_closest_languages(code, names)
    return [name for name in matches if get_script(normalize_language(name)) == get_script(code)]


def find_related_language(code: str, codes: Iterable[str]) -> str | None:
    """Return the language among `codes` with the smallest CLDR matching distance from `code`, if it is at most 40."""
    best_match = langcodes.closest_match(code, list(codes), max_distance=40)[0]
    return None if best_match == "und" else best_match


def get_three_letter_code(code: str) -> str:
    try:
        return langcodes.get(code).to_alpha3()
    except LookupError:
        return get_base_language(code)


@cache
def get_script(code: str) -> str | None:
    return langcodes.get(code).maximize().script


def uses_spaces(code: str) -> bool:
    return get_script(code) not in _UNSPACED_SCRIPTS


def get_english_name(code: str) -> str:
    name = langcodes.get(get_base_language(code)).language_name()
    return code if name.startswith("Unknown language") else name


@cache
def is_widespread(code: str) -> bool:
    """Test whether at least 8 million people write the language, according to CLDR."""
    return langcodes.get(code).writing_population() >= 8_000_000


def is_language_group(code: str) -> bool:
    """Test whether `code` denotes several languages, as `mul` and `roa` do in OPUS-MT model names."""
    return get_english_name(code).endswith(" languages")


def is_compatible_language(code: str, model_language: str) -> bool:
    """Test whether a model for `model_language` can be expected to handle the language `code`."""
    return (
        get_base_language(code) == get_base_language(model_language)
        or langcodes.tag_distance(code, model_language) <= 5
        or is_language_group(model_language)
    )
