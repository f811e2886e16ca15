"""Trimming of a vocabulary to the tokens that a corpus needs."""

import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import replace

from hf_lowres.models.editing.tokenizer_editor import TokenizerEditor
from hf_lowres.models.pretrained_model import LoadedModel
from hf_lowres.models.tokenization.translation_tokenizer import TranslationTokenizer
from hf_lowres.text.alphabet import collect_characters
from hf_lowres.text.resolutions import SENTENCE_BREAK

_CHUNK_SIZE = 10_000


def trim_vocabulary(
    model: LoadedModel,
    tokenizer: TranslationTokenizer,
    sources: Sequence[str],
    targets: Sequence[str],
    generated_ids: Iterable[int],
) -> None:
    """Remove unused tokens. Single characters of the corpus's scripts are retained, so other words stay encodable.

    Args:
        model: The model to trim in place.
        tokenizer: The tokenizer of the direction to retain.
        sources: Source lines whose subwords are retained.
        targets: Target lines whose subwords are retained.
        generated_ids: Further token ids to retain, from the model's own translations.
    """
    old_manifest = model.spec.manifest
    vocabulary = model.spec.vocabulary
    used_ids = {*generated_ids, *vocabulary.special_tokens.values(), *vocabulary.added.values()}
    used_ids.update(*map(tokenizer.encode_domain_tag, old_manifest.domains.values()))
    separators = [SENTENCE_BREAK] if old_manifest.window else []
    for texts, encode in (
        ([*sources, "", *separators], tokenizer.encode_sources),
        ([*targets, *separators], tokenizer.encode_targets),
        (targets, lambda chunk: vocabulary.encode(chunk, target=True)),
    ):
        for start in range(0, len(texts), _CHUNK_SIZE):
            used_ids.update(*encode(texts[start : start + _CHUNK_SIZE]))
    used_tokens = {token for token, token_id in vocabulary.ids.items() if token_id in used_ids}
    scripts = {_get_script(character) for character in collect_characters([*sources, *targets, "a"])}
    characters = (token for token in vocabulary.ids if len(token) == 1 and _get_script(token) in {*scripts, None})
    with TokenizerEditor.from_model(model) as editor:
        editor.retain_tokens(used_tokens.union(characters))
        model.replace_tokenizer(editor.load_tokenizer(), {}, {})

    ids = model.spec.vocabulary.ids
    manifest = model.spec.manifest
    target_language = tokenizer.direction.tgt
    old_scores = old_manifest.pieces.get(target_language, {})
    scores = {subword: score for subword, score in old_scores.items() if subword in ids}
    model.spec.manifest = replace(
        manifest,
        pieces={target_language: scores} if scores else {},
        added_tags={language: tag for language, tag in manifest.added_tags.items() if tag in ids},
        trimmed=True,
        scores=[],
    )


def _get_script(character: str) -> str | None:
    """Return the first word of the Unicode name, such as LATIN; `None` for digits, punctuation and common symbols."""
    is_common = not character.isalpha() and character < "\u3100"
    return None if is_common else unicodedata.name(character, "?").split()[0]
