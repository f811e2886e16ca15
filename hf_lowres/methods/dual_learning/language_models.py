"""Frozen language models for dual learning: pretrained causal models, and n-gram models of the user's data."""

import os
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, AutoTokenizer

from hf_lowres.corpus.table import TextColumn
from hf_lowres.errors import UserError, summarize_error
from hf_lowres.lexicon.kneser_ney import KneserNey
from hf_lowres.models.fetch import fetch_model
from hf_lowres.models.pretrained_model import suppress_transformers_output
from hf_lowres.models.tokenization.translation_tokenizer import TranslationTokenizer
from hf_lowres.text.alphabet import sample_by_stride

_MAX_TRAINING_SENTENCES = 100_000
_FOLD_COUNT = 5
_BATCH_SIZE = 16


class SentenceLikelihoods(NamedTuple):
    """The log-probability of each sentence, and the number of tokens that it sums over."""

    log_probabilities: np.ndarray
    token_counts: np.ndarray


class LanguageModel(Protocol):
    def __call__(self, sentences: Sequence[str]) -> SentenceLikelihoods: ...


class NgramLanguageModel:
    """A Kneser-Ney 4-gram model over subwords.

    Args:
        tokenizer: Tokenizer whose target language is modeled.
        sentences: Training sentences. A large corpus is subsampled.
    """

    def __init__(self, tokenizer: TranslationTokenizer, sentences: Sequence[str]) -> None:
        self._tokenizer = tokenizer
        vocabulary_size = max(tokenizer.spec.vocabulary.ids.values()) + 1
        training_ids = self._encode_sentences(sample_by_stride(sentences, _MAX_TRAINING_SENTENCES))
        self._model = KneserNey(training_ids, vocabulary_size)

    def _encode_sentences(self, sentences: Sequence[str]) -> list[list[int]]:
        prefix_length = len(self._tokenizer.special_ids.forced_ids)
        return [ids[prefix_length:] for ids in self._tokenizer.encode_targets(sentences)]

    def __call__(self, sentences: Sequence[str]) -> SentenceLikelihoods:
        token_ids = self._encode_sentences(sentences)
        return SentenceLikelihoods(self._model.score_sentences(token_ids), np.fromiter(map(len, token_ids), np.int64))


def compute_cross_validated_log_probabilities(
    tokenizer: TranslationTokenizer, sentences: Sequence[str], extra_sentences: Sequence[str]
) -> np.ndarray:
    """Score each sentence with an n-gram model whose training data excludes the sentence's fold.

    Args:
        tokenizer: Tokenizer whose target language is modeled.
        sentences: Sentences to score.
        extra_sentences: Additional training data for every fold.
    """
    log_probabilities = np.zeros(len(sentences))
    folds = [sentences[index::_FOLD_COUNT] for index in range(_FOLD_COUNT)]
    for index, held_out_sentences in enumerate(folds):
        if not held_out_sentences:
            continue
        training_sentences = TextColumn.concatenate([extra_sentences, *folds[:index], *folds[index + 1 :]])
        model = NgramLanguageModel(tokenizer, training_sentences or held_out_sentences)
        log_probabilities[index::_FOLD_COUNT] = model(held_out_sentences).log_probabilities
    return log_probabilities


class CausalLanguageModel:
    """A pretrained causal language model.

    Args:
        model_name: Local directory or Hub name.
        device: Device that the model runs on.
    """

    def __init__(self, model_name: str | os.PathLike[str], device: Any = "cpu") -> None:
        directory = fetch_model(model_name)
        architectures = directory.read_config().get("architectures") or []
        if not any(architecture.endswith(("ForCausalLM", "LMHeadModel")) for architecture in architectures):
            raise UserError(f"{directory} is not a causal language model. Use one such as distilbert/distilgpt2.")
        try:
            with suppress_transformers_output():
                self._tokenizer = AutoTokenizer.from_pretrained(directory.path, trust_remote_code=False)
                model = AutoModelForCausalLM.from_pretrained(
                    directory.path, trust_remote_code=False, weights_only=True, use_kernels=False
                )
        except Exception as error:  # The exception type depends on which file is corrupt.
            raise UserError(f"Cannot load the language model {directory}: {summarize_error(error)}.") from error
        self._model = model.to(device).eval()
        self._eos_id = self._tokenizer.eos_token_id
        self._bos_id = self._eos_id if self._tokenizer.bos_token_id is None else self._tokenizer.bos_token_id
        self._window_size = getattr(model.config, "max_position_embeddings", 1024) - 1

    @torch.no_grad()
    def __call__(self, sentences: Sequence[str]) -> SentenceLikelihoods:
        token_ids = self._tokenizer(list(sentences), add_special_tokens=False, verbose=False)["input_ids"]
        labels = [[*ids, self._eos_id] for ids in token_ids]
        # A sentence that exceeds the context size is scored in consecutive windows.
        windows = [
            (sentence_index, torch.tensor([self._bos_id, *ids[start : start + self._window_size]]))
            for sentence_index, ids in enumerate(labels)
            for start in range(0, len(ids), self._window_size)
        ]
        windows.sort(key=lambda window: len(window[1]))
        log_probabilities = np.zeros(len(labels))
        for start in range(0, len(windows), _BATCH_SIZE):
            sentence_indices, sequences = zip(*windows[start : start + _BATCH_SIZE], strict=True)
            batch = pad_sequence(list(sequences), batch_first=True, padding_value=-100).to(self._model.device)
            logits = self._model(input_ids=batch[:, :-1].clamp(min=0), use_cache=False).logits.float()
            losses = torch.nn.functional.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten(), reduction="none")
            window_losses = losses.view(len(batch), -1).sum(dim=1).cpu().numpy()
            np.add.at(log_probabilities, list(sentence_indices), -window_losses)
        return SentenceLikelihoods(log_probabilities, np.array([len(ids) for ids in labels]))
