"""The CTranslate2 backend, which is the default on a CPU."""

import os
import sys
from collections import deque
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import ctranslate2

from hf_lowres import processes
from hf_lowres.decoding.backends.base import GenerationRequest, Hypothesis
from hf_lowres.files import read_json
from hf_lowres.models.tokenization.translation_tokenizer import TranslationTokenizer


def count_available_cores() -> int:
    """Return the number of CPU cores for this process: `OMP_NUM_THREADS`, or an equal part of the machine's."""
    if os.environ.get("OMP_NUM_THREADS", "").isdecimal():
        return max(1, int(os.environ["OMP_NUM_THREADS"]))
    core_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, core_count // processes.get_world_size())


class CTranslate2Backend:
    """Runs a converted model. On a CPU it has one single-threaded worker per core, as a step parallelizes poorly.

    Args:
        model_path: The CTranslate2 model directory.
        device: `"cpu"` or `"cuda"`.
        seed: Makes sampling reproducible. This limits the backend to one worker, because each worker has its own
            random generator and takes whichever batch is next.
    """

    # CTranslate2 has no hook for modifying each step's probabilities.
    can_contrast = False

    def __init__(self, model_path: Path, device: str = "cpu", seed: int | None = None) -> None:
        core_count = count_available_cores() if device == "cpu" else 1
        self.worker_count = core_count if seed is None else 1
        if seed is not None:
            ctranslate2.set_random_seed(seed)
        self.batch_tokens = 2048 if device == "cpu" else 16384
        self._tokens: list[str] = read_json(model_path / "shared_vocabulary.json")
        self._ids = {token: token_id for token_id, token in enumerate(self._tokens)}
        torch: Any = sys.modules.get("torch")
        torch_thread_count = torch and torch.get_num_threads()
        self._translator = ctranslate2.Translator(
            str(model_path),
            device,
            inter_threads=self.worker_count,
            intra_threads=core_count // self.worker_count,
            max_queued_batches=-1,
        )
        if torch:
            # CTranslate2 shares the OpenMP runtime with torch, and has just set it to one thread.
            torch.set_num_threads(torch_thread_count)

    def generate(
        self, requests: Sequence[GenerationRequest], tokenizer: TranslationTokenizer
    ) -> Iterator[list[Hypothesis]]:
        # The queue is kept short, so that an interrupt does not wait for all requests.
        queue_size = 2 * self.worker_count
        pending_batches: deque[list[Any]] = deque()
        for index in range(len(requests) + queue_size):
            if index < len(requests):
                pending_batches.append(self._submit_request(requests[index], tokenizer))
            if index >= queue_size:
                ranks = range(requests[index - queue_size].n_best)
                results = [future.result() for future in pending_batches.popleft()]
                yield [self._read_hypothesis(result, rank, tokenizer) for result in results for rank in ranks]

    def _read_hypothesis(self, result: Any, rank: int, tokenizer: TranslationTokenizer) -> Hypothesis:
        rank = min(rank, len(result.hypotheses) - 1)
        ids = [self._ids[token] for token in result.hypotheses[rank]]
        return Hypothesis.from_generated_ids(ids, tokenizer, result.scores[rank])

    def _submit_request(self, request: GenerationRequest, tokenizer: TranslationTokenizer) -> list[Any]:
        prefix = self._get_target_prefix(tokenizer)
        return self._translator.translate_batch(
            [self._convert_ids_to_tokens(ids) for ids in request.sources],
            [prefix] * len(request.sources) if prefix else None,
            asynchronous=True,
            beam_size=request.beam_size,
            num_hypotheses=request.n_best,
            max_input_length=0,
            max_decoding_length=request.max_length,
            min_decoding_length=len(tokenizer.special_ids.forced_ids) + 1,
            no_repeat_ngram_size=request.no_repeat_ngram_size,
            return_end_token=True,
            return_scores=True,
            disable_unk=request.suppress_unknown,
            sampling_topk=request.sampling.top_k if request.sampling else 1,
            sampling_temperature=request.sampling.temperature if request.sampling else 1,
        )

    def compute_log_probabilities(
        self, sources: list[list[int]], targets: list[list[int]], tokenizer: TranslationTokenizer
    ) -> list[list[float]]:
        start_ids = [tokenizer.special_ids.decoder_start_id] if tokenizer.spec.decoder_start_id is None else []
        results = self._translator.score_batch(
            list(map(self._convert_ids_to_tokens, sources)),
            [self._convert_ids_to_tokens(start_ids + ids[:-1]) for ids in targets],
            max_batch_size=self.batch_tokens // 4,
            batch_type="tokens",
            max_input_length=0,
        )
        return [result.log_probs for result in results]

    def _get_target_prefix(self, tokenizer: TranslationTokenizer) -> list[str]:
        if tokenizer.spec.decoder_start_id is None:
            return self._convert_ids_to_tokens([tokenizer.special_ids.decoder_start_id])
        return self._convert_ids_to_tokens(tokenizer.special_ids.forced_ids)

    def _convert_ids_to_tokens(self, ids: list[int]) -> list[str]:
        return [self._tokens[token_id] for token_id in ids]
