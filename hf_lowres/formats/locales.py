"""Comparing the languages of a document with those of the model."""

from collections.abc import Iterable
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from hf_lowres.errors import UserError
from hf_lowres.text.languages import (
    Direction,
    find_related_language,
    find_same_script_languages,
    get_base_language,
    get_region,
    is_compatible_language,
    parse_language,
)
from hf_lowres.text.placeholders import remove_placeholders

_MAX_SAMPLE_COUNT = 200


class Locales(NamedTuple):
    """The model's `direction`, and the BCP 47 tag of its target language with any region, such as `pt-BR`."""

    direction: Direction
    target_tag: str


def is_same_language(code: str, spelling: str | None) -> bool:
    """Return whether `spelling` is the language `code` in the same script, or names no known language."""
    return not parse_language(spelling or "") or bool(find_same_script_languages(code, [spelling or ""]))


def check_declared_languages(path: Path, locales: Locales, source: str | None, target: str | None) -> None:
    """Raise a `UserError` if a document declares other languages than the model's, or another target region.

    Args:
        path (`Path`): The document, for the error message.
        locales (`Locales`): The languages to translate between.
        source (`str`, *optional*): The declared source language.
        target (`str`, *optional*): The declared target language.
    """
    direction = locales.direction
    regions = {get_region(locales.target_tag), get_region(target or "")} - {None}
    if is_same_language(direction.src, source) and is_same_language(direction.tgt, target) and len(regions) < 2:
        return
    declared = (f" {source}" if source else "") + (f" into {target}" if target else "")
    raise UserError(
        f"{path} is for translating{declared}, but the model is set to {direction.src}-{locales.target_tag}. "
        "Choose another file or model, or set --src-lang and --tgt-lang."
    )


def detect_target_language(translations: Iterable[str], locales: Locales) -> str | None:
    """Identify the language of a document that declares none.

    Args:
        translations (`Iterable[str]`): Its existing translations.
        locales (`Locales`): The languages to translate between.

    Returns:
        `str` or `None`: The target language of `locales` if CLD2 finds it or a closely related one; `None` if CLD2 has
        no reliable result, does not support the target language, or detects the source language.
    """
    text = "\n".join(map(remove_placeholders, islice(translations, _MAX_SAMPLE_COUNT)))
    if not text.strip():
        return None
    from hf_lowres.text.identification import detect_with_cld2, is_known_to_cld2

    source, target = locales.direction
    detected = detect_with_cld2(text) if is_known_to_cld2(target) else None
    if detected is None or detected == get_base_language(source):
        return None
    return target if is_compatible_language(target, detected) or find_related_language(target, [detected]) else detected
