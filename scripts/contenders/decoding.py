"""Print the sentences per second and the chrF of the PyTorch decoder and of `generate()`, as JSON.

All contenders translate English to German in one process, with the same tokenization, from length-sorted batches and
after a warm-up. The input is the test set, followed by training sentences up to `--sentences`; chrF is on the test set.
"""

import argparse
import copy
import json
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from sacrebleu import corpus_chrf

from hf_lowres.decoding.backends.base import GenerationRequest, Hypothesis, batch_by_length
from hf_lowres.decoding.backends.inference_model import create_inputs
from hf_lowres.decoding.backends.search_loop import configure_inference
from hf_lowres.decoding.backends.transformers_backend import TransformersBackend
from hf_lowres.decoding.checks.degeneration import compute_length_limit
from hf_lowres.models.pretrained_model import LoadedModel
from hf_lowres.models.tokenization.translation_tokenizer import TranslationTokenizer
from hf_lowres.text.languages import Direction

SENTENCE_COUNTS = {"cpu": 256, "cuda": 4000}
DEFAULT_BATCH_SIZE = 32
TUNED_BATCH_SIZES = (256, 512, 1024, 2048)

Translate = Callable[[list[str]], list[str]]


class Contenders:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options
        self.model = LoadedModel.load(options.model)
        self.model.model.to(options.device).eval()
        self.tokenizer = TranslationTokenizer(self.model.spec, Direction("en", "de"))

    def create_request(self, sources: list[list[int]]) -> GenerationRequest:
        length_limit = min(compute_length_limit(max(map(len, sources))), self.model.spec.max_tokens - 1)
        return GenerationRequest(sources, self.options.beam, self.options.length or length_limit, 0)

    def decode_in_order(self, batches: list[list[int]], results: list[list[Hypothesis]]) -> list[str]:
        token_ids = {}
        for batch, hypotheses in zip(batches, results, strict=True):
            token_ids.update(zip(batch, (hypothesis.ids for hypothesis in hypotheses), strict=True))
        return self.tokenizer.decode([token_ids[index] for index in range(len(token_ids))])

    def translate_with_backend(self, backend: TransformersBackend, sentences: list[str]) -> list[str]:
        sources = self.tokenizer.encode_sources(sentences)
        batches = batch_by_length(sources, backend.batch_tokens // self.options.beam, backend.worker_count)
        requests = [self.create_request([sources[index] for index in batch]) for batch in batches]
        return self.decode_in_order(batches, list(backend.generate(requests, self.tokenizer)))

    def translate_with_generate(self, network, batch_size: int, sentences: list[str]) -> list[str]:
        sources = self.tokenizer.encode_sources(sentences)
        order = sorted(range(len(sources)), key=lambda index: -len(sources[index]))
        batches = [order[start : start + batch_size] for start in range(0, len(order), batch_size)]
        network.generation_config = self.model.create_generation_config(self.tokenizer)
        results = []
        for batch in batches:
            request = self.create_request([sources[index] for index in batch])
            network.generation_config.update(
                num_beams=request.beam_size, early_stopping=request.beam_size > 1, max_length=request.max_length + 1
            )
            # This gives `generate()` the attention kernels that are fastest for changing shapes, too.
            with configure_inference(network.device):
                sequences = network.generate(**create_inputs(self.model, request.sources))
            results.append([Hypothesis.from_generated_ids(row[1:], self.tokenizer) for row in sequences.tolist()])
        return self.decode_in_order(batches, results)


def measure_speed(translate: Translate, sentences: list[str], warm_up_count: int) -> tuple[float, list[str]]:
    translate(sentences[:warm_up_count])
    start = time.perf_counter()
    translations = translate(sentences)
    return len(sentences) / (time.perf_counter() - start), translations


def run_contenders(options: argparse.Namespace) -> dict[str, dict[str, float]]:
    """Return each contender's sentences per second, its chrF, and the fraction of outputs equal to the first one's."""

    def read_lines(name: str) -> list[str]:
        return (options.data / name).read_text(encoding="utf-8").removesuffix("\n").split("\n")

    is_cuda = options.device == "cuda"
    sentence_count = options.sentences or SENTENCE_COUNTS[options.device]
    sentences = (read_lines("test.en") + read_lines("train.en"))[:sentence_count]
    references = read_lines("test.de")[:sentence_count]
    contenders = Contenders(options)
    measurements = {}
    network = contenders.model.model
    # The speed of small batches does not depend on their number, so the test set is enough.
    translate_default = partial(contenders.translate_with_generate, network, DEFAULT_BATCH_SIZE)
    name = f"`generate()`, float32, batches of {DEFAULT_BATCH_SIZE}"
    measurements[name] = measure_speed(translate_default, sentences[: len(references)], 4)
    if is_cuda:
        half_network = copy.deepcopy(network).bfloat16()
        for batch_size in TUNED_BATCH_SIZES:
            translate_tuned = partial(contenders.translate_with_generate, half_network, batch_size)
            try:
                measurements[f"`generate()`, bf16, batches of {batch_size}"] = measure_speed(
                    translate_tuned, sentences, batch_size
                )
            except torch.OutOfMemoryError:
                break
    dtypes = {"hf-lowres, float32": torch.float32, "hf-lowres": None} if is_cuda else {"hf-lowres": None}
    for name, dtype in dtypes.items():
        translate = partial(contenders.translate_with_backend, TransformersBackend(contenders.model, dtype=dtype))
        measurements[name] = measure_speed(translate, sentences, TUNED_BATCH_SIZES[-1] if is_cuda else 4)

    _, expected = next(iter(measurements.values()))
    results = {}
    for name, (speed, translations) in measurements.items():
        results[name] = {"speed": speed}
        if not options.length:
            results[name]["chrf"] = corpus_chrf(translations[: len(references)], [references]).score
            results[name]["agreement"] = sum(map(str.__eq__, translations, expected)) / len(expected)
    return results


def parse_options(arguments: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("data", type=Path)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--beam", type=int, default=4)
    parser.add_argument("--sentences", type=int, help=f"default: {SENTENCE_COUNTS}")
    parser.add_argument("--length", type=int, help="the output length, for random weights, which never end a sentence")
    return parser.parse_args(arguments)


if __name__ == "__main__":
    print(json.dumps(run_contenders(parse_options())))
