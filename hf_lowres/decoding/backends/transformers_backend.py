"""The PyTorch backend, on the model's own device. In float32 its output is that of `generate()`."""

import math
from collections.abc import Iterator, Sequence
from functools import cached_property

import torch

from hf_lowres.decoding.backends import cuda_graphs
from hf_lowres.decoding.backends.base import GenerationRequest, Hypothesis, batch_by_length
from hf_lowres.decoding.backends.batch_state import BatchState, Scorer
from hf_lowres.decoding.backends.contrastive import ContrastiveScorer, create_variants
from hf_lowres.decoding.backends.inference_model import InferenceModel, create_inputs, evaluation_mode, select_dtype
from hf_lowres.decoding.backends.search_loop import configure_inference, run_search
from hf_lowres.decoding.backends.searches import BeamSearch, Constraints, SamplingSearch, TokenSearch
from hf_lowres.models.pretrained_model import LoadedModel
from hf_lowres.models.tokenization.translation_tokenizer import TranslationTokenizer
from hf_lowres.progress import log

# The fraction of a GPU's memory that one batch is planned to take.
_MEMORY_FRACTION = 0.25


class TransformersBackend:
    """Translates with the decoder weights that the model has at the first call. It never modifies the model.

    Args:
        model: The model, on the device to use.
        seed: Makes sampling repeatable.
        dtype: The precision of generation. The default is half precision on a GPU that supports it, else float32.
            `compute_log_probabilities` and `compute_sentence_embeddings` always use float32.
    """

    worker_count = 1
    can_contrast = True
    # Whether the scores are log-probabilities, which may be normalized again after tokens have been excluded.
    _has_normalized_scores = True

    def __init__(self, model: LoadedModel, seed: int | None = None, dtype: torch.dtype | None = None) -> None:
        if seed is not None:
            torch.manual_seed(seed)
        self._model = model
        self._device = model.model.device
        self._dtype = dtype or select_dtype(self._get_models())
        self._scoring_tokens = 2048 if self._device.type == "cpu" else 8192
        self.batch_tokens = 2048 if self._device.type == "cpu" else 131072
        # From the total and not the free memory, so that batches, and thus rounding, are the same in every run.
        is_cuda = self._device.type == "cuda"
        total_memory = torch.cuda.get_device_properties(self._device).total_memory if is_cuda else math.inf
        self._batch_bytes = _MEMORY_FRACTION * total_memory

    def _get_models(self) -> list[LoadedModel]:
        return [self._model]

    @cached_property
    def _inference_models(self) -> list[InferenceModel]:
        with configure_inference(self._device):
            return [InferenceModel(model, self._dtype) for model in self._get_models()]

    def generate(
        self, requests: Sequence[GenerationRequest], tokenizer: TranslationTokenizer
    ) -> Iterator[list[Hypothesis]]:
        for request in requests:
            hypotheses = self._generate_within_memory(request, tokenizer)
            if self._dtype == torch.float16 and any(math.isnan(result.log_probability) for result in hypotheses):
                log.warning("The model overflows in float16. Decoding continues in float32.")
                self._dtype = torch.float32
                del self._inference_models
                hypotheses = self._generate_within_memory(request, tokenizer)
            yield hypotheses

    def _generate_within_memory(self, request: GenerationRequest, tokenizer: TranslationTokenizer) -> list[Hypothesis]:
        """Split `request` into batches of at most `_batch_bytes`, and lower that limit whenever memory runs out."""
        hypotheses: list[Hypothesis] = []
        sources = request.sources
        while sources:
            sentence_bytes = self._estimate_sentence_bytes(request, max(map(len, sources)))
            count = max(1, int(min(len(sources), self._batch_bytes / sentence_bytes)))
            try:
                with configure_inference(self._device):
                    hypotheses += self._generate_batch(request._replace(sources=sources[:count]), tokenizer)
                sources = sources[count:]
                continue
            except torch.OutOfMemoryError:
                if count == 1:
                    raise
            # Outside the handler, whose traceback holds the batch's tensors.
            cuda_graphs.RECORDER.release_memory()
            self._batch_bytes = count // 2 * sentence_bytes
            log.info("Out of memory with %d sentences in a batch. Decoding continues with %d.", count, count // 2)
        return hypotheses

    def _estimate_sentence_bytes(self, request: GenerationRequest, source_length: int) -> int:
        variant_count = request.contrast.variant_count if request.contrast else 1
        sizes = (
            model.estimate_bytes(source_length, request.beam_size, request.max_length)
            for model in self._inference_models
        )
        return variant_count * sum(sizes)

    def _generate_batch(self, request: GenerationRequest, tokenizer: TranslationTokenizer) -> list[Hypothesis]:
        vocabulary_size = self._inference_models[0].decoder.vocabulary_size
        return run_search(self.create_search(request, tokenizer), vocabulary_size, self._dtype)

    def create_search(self, request: GenerationRequest, tokenizer: TranslationTokenizer) -> TokenSearch:
        """Encode the sources of `request`, and return its search before the first step."""
        special_ids = tokenizer.special_ids
        beam_size = request.n_best if request.sampling else request.beam_size
        state = BatchState(len(request.sources), beam_size, request.max_length, self._device)
        scorer = self._create_scorer(request, tokenizer, state)
        suppressed_ids = [tokenizer.spec.vocabulary.unk_id] if request.suppress_unknown else []
        # As in the model's `generation_config`.
        renormalize = (
            bool(self._model.architecture.get_suppressed_ids()) and self._has_normalized_scores and not request.contrast
        )
        constraints = Constraints(
            [special_ids.decoder_start_id, *special_ids.forced_ids],
            special_ids.eos_id,
            request.no_repeat_ngram_size,
            suppressed_ids,
            renormalize,
        )
        if not request.sampling:
            return BeamSearch(state, scorer, constraints, request.n_best)
        shape = (state.sentence_count, state.beam_size)
        quantiles = torch.rand(*shape, request.max_length).to(self._device)
        max_lengths = torch.full(shape, request.max_length - len(special_ids.forced_ids), device=self._device)
        return SamplingSearch(state, scorer, constraints, request.sampling, quantiles, max_lengths)

    def _create_scorer(self, request: GenerationRequest, tokenizer: TranslationTokenizer, state: BatchState) -> Scorer:
        model = self._inference_models[0]
        if not request.contrast:
            return model.create_scorer(state, request.sources, tokenizer.special_ids)
        variants = create_variants(request.sources, tokenizer, request.contrast)
        scorers = [model.create_scorer(state, variant.sources, variant.tokenizer.special_ids) for variant in variants]
        return ContrastiveScorer(scorers, [variant.weight for variant in variants])

    def compute_sentence_embeddings(self, sources: list[list[int]]) -> torch.Tensor:
        """Return the mean of each source's encoder states, on the CPU."""
        means = torch.empty(len(sources), self._model.model.config.d_model)
        for batch in batch_by_length(sources, self._scoring_tokens, self.worker_count):
            inputs = create_inputs(self._model, [sources[index] for index in batch])
            with evaluation_mode(self._model) as network, configure_inference(self._device):
                states = network.get_encoder()(**inputs)[0]
            mask = inputs["attention_mask"].unsqueeze(2)
            means[batch] = ((states * mask).sum(dim=1) / mask.sum(dim=1)).float().cpu()
        return means

    def compute_log_probabilities(
        self, sources: list[list[int]], targets: list[list[int]], tokenizer: TranslationTokenizer
    ) -> list[list[float]]:
        results: dict[int, list[float]] = {}
        for batch in batch_by_length(targets, self._scoring_tokens // 4, self.worker_count):
            sequences = [[tokenizer.special_ids.decoder_start_id, *targets[index]] for index in batch]
            inputs = create_inputs(self._model, [sources[index] for index in batch], sequences)
            labels = inputs["decoder_input_ids"][:, 1:, None]
            inputs["decoder_input_ids"] = inputs["decoder_input_ids"][:, :-1].contiguous()
            with evaluation_mode(self._model) as network, configure_inference(self._device):
                logits = network(**inputs, use_cache=False).logits
            logits[..., self._model.architecture.get_suppressed_ids()] = -torch.inf
            # Row by row, which needs no second copy of the logits, and with one read from the device.
            scores = [row.log_softmax(dim=1).gather(1, label) for row, label in zip(logits, labels, strict=True)]
            for index, row in zip(batch, torch.stack(scores).squeeze(2).tolist(), strict=True):
                results[index] = row[: len(targets[index])]
        return [results[index] for index in range(len(targets))]
