"""Translating the messages of any file format: ICU branches, access keys, hard wraps and format strings."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from enum import Enum, auto
from functools import partial
from itertools import islice
from typing import Any

from hf_lowres.decoding.results import FLAG_DESCRIPTIONS, TranslationResult
from hf_lowres.decoding.translator import Translator
from hf_lowres.formats.access_keys import remove_access_key, remove_shortcut
from hf_lowres.formats.columns import separate_columns
from hf_lowres.formats.document import Message
from hf_lowres.formats.format_strings import has_choice_format, mask_directives, require_directives
from hf_lowres.formats.icu_variants import IcuTemplate
from hf_lowres.formats.locales import Locales
from hf_lowres.formats.rewrites import INLINE_CODE, Rewrite, require_matches, strip_whitespace, substitute_count
from hf_lowres.formats.wrapping import unwrap_lines
from hf_lowres.progress import log
from hf_lowres.text.icu import IcuError, has_selector


class _Attempt(Enum):
    """How a message is shown to the model. Each is tried if the one before gives an invalid translation."""

    SAMPLE_COUNTS = auto()
    PLACEHOLDERS = auto()
    ISOLATED_DIRECTIVES = auto()


def translate_messages(
    translator: Translator, messages: Sequence[Message], locales: Locales, n_best: int = 1, progress: Any = None
) -> list[TranslationResult]:
    """Translate messages so that each translation is valid in the syntax of its source.

    Args:
        translator (`Translator`): Translates the segments.
        messages (`Sequence[Message]`): The messages.
        locales (`Locales`): Their plural rules decide the branches of ICU messages.
        n_best (`int`, *optional*, defaults to 1): The maximum number of translations of each message.
        progress (`tqdm`, *optional*): Is advanced by one for each segment. Its total is set if it has none.

    Returns:
        `list[TranslationResult]`: One for each message. If there is no valid translation, it has the source text,
        and `is_failure` is true of it.
    """
    expansions = [_expand_message(message, locales) for message in messages]
    variants = [variant for _, message_variants in expansions for variant in message_variants]
    results = iter(_translate_variants(translator, variants, n_best, progress))
    return [
        _combine_results(message, template, list(islice(results, len(message_variants))))
        for message, (template, message_variants) in zip(messages, expansions, strict=True)
    ]


def is_failure(result: TranslationResult) -> bool:
    """Return whether `result` stands for a message that has no valid translation."""
    return result.origin == "source" and "placeholder" in result.flags


def _create_failure(text: str) -> TranslationResult:
    return TranslationResult(text, text, 0.0, ("placeholder",), "source")


def _expand_message(message: Message, locales: Locales) -> tuple[IcuTemplate | None, list[Message]]:
    if not has_selector(message.text):
        return None, [message]
    try:
        template = IcuTemplate(message.text, locales)
    except IcuError as error:
        unit = "line" if isinstance(message.location, int) else "unit"
        log.warning("The ICU message of %s %s is not translated: %s.", unit, message.location, error)
        return None, []
    # The arguments are placeholders now, and are checked like those of a brace format string.
    flags = (*message.format_flags, "icu-format")
    return template, [
        replace(message, text=variant.text, format_flags=flags, count_samples=variant.count_samples)
        for variant in template.variants
    ]


def _rewrite_message(message: Message, attempt: _Attempt) -> Rewrite:
    flags = message.format_flags
    rewrite = strip_whitespace(message.text)
    rewrite = rewrite.then(partial(require_matches, pattern=INLINE_CODE))
    rewrite = rewrite.then(partial(unwrap_lines, collapses_whitespace=message.collapses_whitespace))
    if message.access_keys:
        rewrite = rewrite.then(remove_shortcut).then(partial(remove_access_key, detector=message.access_keys))
    rewrite = rewrite.then(partial(require_directives, flags=flags))
    if not message.collapses_whitespace and attempt is not _Attempt.ISOLATED_DIRECTIVES:
        rewrite = rewrite.then(separate_columns).then(partial(require_matches, pattern=INLINE_CODE))
    if attempt is _Attempt.SAMPLE_COUNTS:
        for placeholder, samples in message.count_samples:
            rewrite = rewrite.then(partial(substitute_count, placeholder=placeholder, samples=samples))
    return rewrite.then(partial(mask_directives, flags=flags, isolates=attempt is _Attempt.ISOLATED_DIRECTIVES))


def _translate_variants(
    translator: Translator, variants: Sequence[Message], n_best: int, progress: Any
) -> list[TranslationResult]:
    results = [_create_failure(variant.text) for variant in variants]
    if progress is not None and progress.total is None:
        progress.total = len(variants)
    # The text of the last attempt, for each variant that has no valid translation yet.
    pending: dict[int, str | None] = dict.fromkeys(range(len(variants)))
    for attempt in _Attempt:
        rewrites = {index: _rewrite_message(variants[index], attempt) for index in pending}
        rewrites = {index: rewrite for index, rewrite in rewrites.items() if rewrite.text != pending[index]}
        texts = [rewrite.text for rewrite in rewrites.values()]
        attempt_progress = progress if attempt is _Attempt.SAMPLE_COUNTS else None
        translations = translator.stream_segments(texts, n_best, progress=attempt_progress)
        for (index, rewrite), result in zip(rewrites.items(), translations, strict=True):
            translation = rewrite.restore(result.text)
            if translation is None:
                pending[index] = rewrite.text
                continue
            del pending[index]
            flags = result.flags
            if attempt is _Attempt.ISOLATED_DIRECTIVES or has_choice_format(variants[index].text):
                flags = _sort_flags({*flags, "placeholder"})
            alternatives = tuple(filter(None, map(rewrite.restore, result.alternatives)))
            source = variants[index].text
            results[index] = replace(result, source=source, text=translation, flags=flags, alternatives=alternatives)
    return results


def _sort_flags(flags: set[str]) -> tuple[str, ...]:
    return tuple(flag for flag in FLAG_DESCRIPTIONS if flag in flags)


def _combine_results(
    message: Message, template: IcuTemplate | None, results: list[TranslationResult]
) -> TranslationResult:
    if not results or any(map(is_failure, results)):
        return _create_failure(message.text)
    if template is None:
        return results[0]
    text, *alternatives = map(template.assemble, _list_candidates(results))
    confidence = min(result.confidence for result in results)
    flags = _sort_flags({flag for result in results for flag in result.flags})
    is_copy = all(result.origin == "source" for result in results)
    return TranslationResult(message.text, text, confidence, flags, "source" if is_copy else "model", (*alternatives,))


def _list_candidates(results: list[TranslationResult]) -> Iterator[list[str]]:
    """Yield the best translation of each variant, then the second best where there is one, and so on."""
    yield [result.text for result in results]
    for rank in range(max(len(result.alternatives) for result in results)):
        yield [result.alternatives[rank] if rank < len(result.alternatives) else result.text for result in results]
