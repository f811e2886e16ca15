"""Replacement of a trained model's vocabulary. Subwords that occur in both vocabularies keep their embeddings."""

from collections.abc import Sequence
from dataclasses import replace

from hf_lowres.models.editing.tokenizer_editor import TokenizerEditor
from hf_lowres.models.pretrained_model import LoadedModel
from hf_lowres.models.tokenization.subwords import WORD_START, protos, train_sentencepiece
from hf_lowres.text.alphabet import collect_characters


def replace_vocabulary(model: LoadedModel, texts: Sequence[str], max_subwords: int) -> tuple[int, int]:
    """Learn a new vocabulary. Tags and single characters are retained.

    A new subword's embedding is initialized from its segmentation in the old vocabulary.

    Args:
        model: The model to modify in place.
        texts: The lines to learn subwords from.
        max_subwords: The maximum number of multi-character subwords.

    Returns:
        The number of learned subwords that the old vocabulary has too, and the number of new ones.
    """
    vocabulary = model.spec.vocabulary
    with TokenizerEditor.from_model(model) as editor:
        subword_models = list(dict.fromkeys(editor.subword_models))
        model_proto = train_sentencepiece(texts, max_subwords, subword_models[0].is_bpe)
        entries = protos.ModelProto.FromString(model_proto).pieces
        scores = {entry.piece: entry.score for entry in entries if entry.type == entry.NORMAL}
        new_subwords = [subword for subword in scores if subword not in vocabulary.ids]
        initialized_from = {
            subword: subword_models[-1].tokenize(subword) for subword in new_subwords if subword != WORD_START
        }
        reserved_tokens = {*vocabulary.special_tokens, *vocabulary.added, *model.spec.get_language_tags().values()}
        # A known character stays known, even if `texts` lack it.
        old_characters = [token for token in editor.tokens if len(token) == 1 and token not in scores]
        scores |= dict.fromkeys(old_characters, min(scores.values()) - 1)
        for subword_model in subword_models:
            subword_model.disable_normalization(collect_characters(texts) - {WORD_START})
            subword_model.replace_subwords(scores)
        retained_tokens = [token for token in editor.tokens if token in scores or token in reserved_tokens]
        editor.tokens = dict.fromkeys([*retained_tokens, *new_subwords])
        model.replace_tokenizer(editor.load_tokenizer(), initialized_from, {})
    model.spec.manifest = replace(model.spec.manifest, pieces={}, trimmed=False, scores=[], unfamiliar=True)
    return len(scores) - len(old_characters) - len(new_subwords), len(new_subwords)
