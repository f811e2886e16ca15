"""The PyTorch decoder compared with `generate()`, and its behavior on devices."""

import copy
import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from peft import IA3Config, get_peft_model
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from hf_lowres.decoding.backends import cuda_graphs, search_loop
from hf_lowres.decoding.backends.base import ContrastConfig, GenerationRequest, SamplingConfig
from hf_lowres.decoding.backends.ensemble import EnsembleBackend, create_weight_function
from hf_lowres.decoding.backends.inference_model import create_inputs
from hf_lowres.decoding.backends.lm_fusion import FusionBackend
from hf_lowres.decoding.backends.static_decoder import StaticDecoder
from hf_lowres.decoding.backends.top_k import CHUNK_SIZE, sample_tokens, select_top_k
from hf_lowres.decoding.backends.transformers_backend import TransformersBackend
from hf_lowres.models.components.language_model import LanguageModel
from hf_lowres.models.manifest import LANGUAGE_MODEL_FILE
from hf_lowres.models.pretrained_model import LoadedModel
from hf_lowres.models.tokenization.translation_tokenizer import TranslationTokenizer
from hf_lowres.text.languages import Direction

from fixtures import toys

EN_DE = Direction("en", "de")
# The last sentences are unlike the training data, so that beams compete and hypotheses differ in length.
SENTENCES = [source for source, _ in toys.UNSEEN[:5]] + ["here here today red", "quiz", "cat dog cat dog cat dog, why?"]
KINDS = ["beam", "sampling", "contrast", "ensemble", "fusion"]


def load_model(directory, device="cpu"):
    model = LoadedModel.load(directory)
    model.model.to(device)
    return model, TranslationTokenizer(model.spec, EN_DE)


def create_request(tokenizer, beam_size=4, max_length=20, no_repeat_ngram_size=0, **options):
    return GenerationRequest(
        tokenizer.encode_sources(SENTENCES), beam_size, max_length, no_repeat_ngram_size, **options
    )


def run_request(backend, request, tokenizer):
    torch.manual_seed(0)
    (hypotheses,) = backend.generate([request], tokenizer)
    return hypotheses


def get_outputs(hypotheses):
    return [(hypothesis.ids, hypothesis.finished) for hypothesis in hypotheses]


def run_generate(model, request, tokenizer):
    config = model.create_generation_config(tokenizer)
    config.update(
        num_beams=request.beam_size, early_stopping=request.beam_size > 1, num_return_sequences=request.n_best
    )
    config.update(max_length=request.max_length + 1, no_repeat_ngram_size=request.no_repeat_ngram_size)
    model.architecture.model.generation_config = config
    sequences = model.architecture.model.eval().generate(**create_inputs(model, request.sources))
    rows = sequences[:, 1 + len(tokenizer.special_ids.forced_ids) :].tolist()
    return [
        (row[: row.index(tokenizer.special_ids.eos_id)], True) if tokenizer.special_ids.eos_id in row else (row, False)
        for row in rows
    ]


def attach_language_model(model, **manifest_fields):
    torch.manual_seed(0)
    row_count, hidden_size = model.model.lm_head.weight.shape
    language_model = LanguageModel(np.arange(0, row_count, 2), row_count, hidden_size).eval()
    language_model.link.weight.data.normal_(std=0.1)
    language_model.is_rare[::3] = True
    parts = {LANGUAGE_MODEL_FILE: language_model.to_bytes()}
    model.spec.manifest = replace(model.spec.manifest, parts=parts, **manifest_fields)
    return language_model


def create_backend_and_request(kind, model, tokenizer, dtype=None):
    """Together, the kinds reach every scorer, search and constraint."""
    request = create_request(tokenizer, max_length=45, no_repeat_ngram_size=3, suppress_unknown=True)
    if kind == "ensemble":
        return EnsembleBackend([model, model], EN_DE, create_weight_function([1, 2], 2, EN_DE), dtype), request
    if kind == "fusion":
        attach_language_model(model, deep_fusion=True, rare_bonus=0.2)
        return FusionBackend(model, 0.1, dtype), request
    options = {
        "sampling": {"sampling": SamplingConfig(0), "n_best": 2},
        "contrast": {"contrast": ContrastConfig((), 0, 0.3)},
    }
    return TransformersBackend(model, dtype=dtype), request._replace(**options.get(kind, {}))


@pytest.mark.parametrize("family", toys.FAMILIES)
def test_backend_output_equals_generate(toy, family):
    model, tokenizer = load_model(toy(family, trained=True))
    backend = TransformersBackend(model)
    for options in (
        {"beam_size": 1},
        {"n_best": 4},
        {"n_best": 2, "max_length": 6},
        {"beam_size": 3, "no_repeat_ngram_size": 2},
    ):
        request = create_request(tokenizer, **options)
        assert get_outputs(run_request(backend, request, tokenizer)) == run_generate(model, request, tokenizer), options


@pytest.mark.parametrize("family", ["marian", "mbart50", "t5"])
def test_backend_output_equals_generate_with_two_layers_after_the_cache_grows(toy, family):
    model, tokenizer = load_model(toy(family))
    config = model.model.config
    config.update({model.architecture.decoder_depth_key: 2, "num_hidden_layers": 2})
    config.init_std, config.initializer_factor = 0.3, 1.0
    torch.manual_seed(0)
    model = LoadedModel(type(model.model)(config), model.tokenizer)
    request = create_request(tokenizer, beam_size=2, max_length=40, no_repeat_ngram_size=3)
    expected = run_generate(model, request, tokenizer)
    assert max(len(ids) for ids, _ in expected) > 32
    assert get_outputs(run_request(TransformersBackend(model), request, tokenizer)) == expected


@pytest.mark.parametrize("adapter", ["lora", "ia3"])
def test_backend_applies_unmerged_adapters(toy, adapter):
    model, tokenizer = load_model(toy(trained=True))
    request = create_request(tokenizer)
    without_adapter = run_generate(model, request, tokenizer)
    if adapter == "lora":
        model.add_lora(2)
    else:
        model.model = get_peft_model(
            model.model, IA3Config(target_modules=["v_proj", "fc2"], feedforward_modules=["fc2"])
        )
    torch.manual_seed(0)
    for name, parameter in model.architecture.decoder.named_parameters():
        if adapter in name:
            parameter.data.normal_(std=0.3)
    actual = get_outputs(run_request(TransformersBackend(model), request, tokenizer))
    assert actual == run_generate(model, request, tokenizer)
    assert actual != without_adapter


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_backend_in_half_precision_leaves_a_training_model_unchanged(toy, dtype):
    model, tokenizer = load_model(toy("mbart50", trained=True))
    request = create_request(tokenizer)
    expected = get_outputs(run_request(TransformersBackend(model), request, tokenizer))
    initial_weights = copy.deepcopy(model.model.train().state_dict())
    with model.architecture.override_dropout(0.5):
        actual = get_outputs(run_request(TransformersBackend(model, dtype=dtype), request, tokenizer))
    assert actual[:5] == expected[:5]
    assert all(module.training for module in model.model.modules())
    torch.testing.assert_close(model.model.state_dict(), initial_weights, rtol=0, atol=0)


@pytest.mark.parametrize("options", [{"n_best": 2}, {"sampling": SamplingConfig(5, 2.0), "n_best": 3}])
def test_log_probability_is_the_mean_over_generated_tokens(toy, options):
    model, tokenizer = load_model(toy("mbart50", trained=True))
    backend = TransformersBackend(model)
    request = create_request(tokenizer, max_length=7, **options)
    forced_ids = tokenizer.special_ids.forced_ids
    hypotheses = run_request(backend, request, tokenizer)
    targets = [
        [*forced_ids, *ids, *([tokenizer.special_ids.eos_id] if finished else [])]
        for ids, finished in get_outputs(hypotheses)
    ]
    scores = backend.compute_log_probabilities(
        [ids for ids in request.sources for _ in range(request.n_best)], targets, tokenizer
    )
    expected = [np.mean(row[len(forced_ids) :]) for row in scores]
    assert {hypothesis.finished for hypothesis in hypotheses} == {False, True}
    assert [hypothesis.log_probability for hypothesis in hypotheses] == pytest.approx(expected, abs=1e-4)


def test_fusion_scores_follow_the_formula(toy):
    model, tokenizer = load_model(toy("mbart50", trained=True))
    language_model = attach_language_model(model, deep_fusion=True, rare_bonus=0.7)
    request = create_request(tokenizer, n_best=4)
    special_ids = tokenizer.special_ids
    for index, hypothesis in enumerate(run_request(FusionBackend(model, 0.3), request, tokenizer)[-8:]):
        tokens = [
            special_ids.decoder_start_id,
            *special_ids.forced_ids,
            *hypothesis.ids,
            *([special_ids.eos_id] if hypothesis.finished else []),
        ]
        inputs = create_inputs(model, [request.sources[index // 4 - 2]], [tokens[:-1]])
        states = language_model.compute_states(inputs["decoder_input_ids"])
        logits = (
            model.model(**inputs).logits + language_model.compute_fusion_states(states) @ model.model.lm_head.weight.T
        )
        scores = (
            logits.log_softmax(2)
            + 0.3 * language_model.compute_log_probabilities(states)
            + 0.7 * language_model.is_rare
        )
        expected = scores[0, range(len(tokens) - 1), tokens[1:]][len(special_ids.forced_ids) :].mean().item()
        assert hypothesis.log_probability == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("suppress_unknown", [False, True])
def test_suppress_unknown_excludes_the_unknown_token(toy, suppress_unknown):
    model, tokenizer = load_model(toy(trained=True))
    unknown = tokenizer.spec.vocabulary.unk_id
    model.model.final_logits_bias[0, unknown] = 30
    hypotheses = run_request(
        TransformersBackend(model), create_request(tokenizer, suppress_unknown=suppress_unknown), tokenizer
    )
    assert {unknown in hypothesis.ids for hypothesis in hypotheses} == {not suppress_unknown}


@pytest.mark.parametrize("size", [3, 40 * CHUNK_SIZE, 40 * CHUNK_SIZE + 7])
def test_select_top_k_equals_topk(size):
    scores = torch.randn(3, 2, size, generator=torch.manual_seed(0))
    scores[0, 0, -3:] += 10
    torch.testing.assert_close(select_top_k(scores, 5), tuple(scores.topk(min(5, size))))


@pytest.mark.parametrize(
    ("sampling", "quantiles", "expected"),
    [
        (SamplingConfig(0), [0, 0.09, 0.11, 0.71, 1], [1, 1, 2, 3, 3]),
        (SamplingConfig(9), [0.59, 0.61, 0.91], [2, 3, 1]),
        # At half the temperature the two most probable tokens have the ratio 0.36 to 0.09.
        (SamplingConfig(2, 0.5), [0.79, 0.81, 0.999], [2, 3, 3]),
    ],
)
def test_sample_tokens_inverts_the_cumulative_distribution(sampling, quantiles, expected):
    scores = torch.tensor([0, 0.1, 0.6, 0.3, 0]).log().repeat(len(quantiles), 1)
    assert sample_tokens(scores, sampling, torch.tensor(quantiles).unsqueeze(1))[:, 0].tolist() == expected


def limit_sentence_count(monkeypatch, max_count):
    compute_log_probabilities, counts = StaticDecoder.compute_log_probabilities, []

    def compute_or_fail(decoder, states):
        counts.append(len(states))
        if len(states) > max_count:
            raise torch.OutOfMemoryError
        return compute_log_probabilities(decoder, states)

    monkeypatch.setattr(StaticDecoder, "compute_log_probabilities", compute_or_fail)
    return counts


def test_backend_halves_batches_after_out_of_memory_and_remembers_the_limit(toy, monkeypatch):
    model, tokenizer = load_model(toy(trained=True))
    request = create_request(tokenizer, n_best=2)
    request = request._replace(sources=[request.sources[0]] * 4 + [request.sources[0][::-1]] * 4)
    expected = get_outputs(run_request(TransformersBackend(model), request, tokenizer))
    counts = limit_sentence_count(monkeypatch, 3)
    assert list(map(get_outputs, TransformersBackend(model).generate([request, request], tokenizer))) == [expected] * 2
    assert [count for count in counts if count > 3] == [8, 4]


def test_backend_raises_if_one_sentence_exceeds_memory(toy, monkeypatch):
    model, tokenizer = load_model(toy())
    limit_sentence_count(monkeypatch, 0)
    with pytest.raises(torch.OutOfMemoryError):
        run_request(TransformersBackend(model), create_request(tokenizer), tokenizer)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_backend_continues_in_float32_after_a_float16_overflow(toy, messages, device):
    model, tokenizer = load_model(toy(trained=True), device)
    model.architecture.decoder.layers[0].fc2.weight.data *= 1e6
    request = create_request(tokenizer, max_length=5)
    actual = run_request(TransformersBackend(model, dtype=torch.float16), request, tokenizer)
    assert actual == run_request(TransformersBackend(model, dtype=torch.float32), request, tokenizer)
    assert "overflows in float16" in messages.text


class MetaDeviceCheck(TorchDispatchMode):
    """Fails on an operand that is not on the meta device. Reading a meta tensor from the host fails by itself."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        assert all(tensor.is_meta for tensor in tensors), function
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize(
    ("family", "kind"), [*(("mbart50", kind) for kind in KINDS), ("mt5", "beam"), ("nllb", "beam")]
)
def test_search_step_uses_one_device_and_reads_nothing_from_it(toy, family, kind):
    model, tokenizer = load_model(toy(family))
    model.model.to("meta")
    # Transformers reads the attention mask from the host.
    model.architecture.encoder.forward = lambda input_ids, **_: [torch.empty(*input_ids.shape, 32, device="meta")]
    backend, request = create_backend_and_request(kind, model, tokenizer, torch.float16)
    with torch.no_grad():
        search = backend.create_search(request, tokenizer)
        search.state.remove_sentences([True] + [False] * 7)
        with MetaDeviceCheck():
            search.run_step(8, prefix_index=0)
            search.state.reserve(33)
            search.run_step(search.state.capacity)
    assert all(tensor.is_meta for tensor in search.state.get_mutable_tensors())


class FakeRecorder(cuda_graphs.GraphRecorder):
    """Takes the graph path on a CPU, with `create_replay(step)` in place of a capture."""

    def __init__(self, create_replay):
        super().__init__()
        self.create_replay = create_replay
        self.capture_count = 0

    def supports(self, device):
        return True

    def capture(self, step, device):
        self.capture_count += 1
        return self.create_replay(step)


def record_operations(step):
    """Like a CUDA graph, replay the operations of one call on the same tensors, and none of its Python code."""
    operations = []

    class Recording(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            operations.append((function, args, kwargs or {}, function(*args, **(kwargs or {}))))
            return operations[-1][-1]

    def replay():
        if not operations:
            with Recording():
                return step()
        for function, args, kwargs, outputs in operations:
            results = function(*args, **kwargs)
            for output, result in zip(tree_leaves(outputs), tree_leaves(results), strict=True):
                if output.data_ptr() != result.data_ptr():
                    output.copy_(result)
        return None

    return replay


def fail_capture(step):
    raise RuntimeError("operation not permitted when stream is capturing")


def corrupt_scores(step):
    def replay():
        step()
        step.func.__self__._scores.tensor.add_(0.5)

    return replay


@pytest.mark.parametrize("kind", KINDS)
def test_graph_replay_gives_the_eager_output(toy, monkeypatch, kind):
    model, tokenizer = load_model(toy("mbart50", trained=kind != "beam"))
    backend, request = create_backend_and_request(kind, model, tokenizer)
    expected = get_outputs(run_request(backend, request, tokenizer))
    monkeypatch.setattr(cuda_graphs, "RECORDER", FakeRecorder(record_operations))
    monkeypatch.setattr(search_loop._SearchLoop, "_is_cpu", False)
    monkeypatch.setattr(search_loop, "MIN_GRAPH_LOGITS", 0)
    assert get_outputs(run_request(backend, request, tokenizer)) == expected
    assert cuda_graphs.RECORDER.capture_count > (kind == "beam")
    assert cuda_graphs.RECORDER.is_enabled


@pytest.mark.parametrize(
    ("create_replay", "message"),
    [
        (fail_capture, "could not be captured (operation not permitted"),
        (lambda step: lambda: None, "differs from eager execution"),
        (corrupt_scores, "differs from eager execution"),
    ],
)
def test_faulty_graph_is_logged_once_and_decoding_continues(toy, monkeypatch, messages, create_replay, message):
    model, tokenizer = load_model(toy(trained=True))
    backend = TransformersBackend(model)
    request = create_request(tokenizer)
    expected = get_outputs(run_request(backend, request, tokenizer))
    monkeypatch.setattr(cuda_graphs, "RECORDER", FakeRecorder(create_replay))
    assert list(map(get_outputs, backend.generate([request, request], tokenizer))) == [expected] * 2
    assert cuda_graphs.RECORDER.capture_count == 1
    assert messages.text.count(message) == 1


def test_batch_too_large_for_a_graph_gives_the_same_output_with_fewer_reads(toy, monkeypatch):
    model, tokenizer = load_model(toy("t5", trained=True))
    request = create_request(tokenizer, n_best=4)
    monkeypatch.setattr(cuda_graphs, "RECORDER", FakeRecorder(fail_capture))
    monkeypatch.setattr(search_loop._SearchLoop, "_is_cpu", False)
    monkeypatch.setattr(search_loop, "MAX_GRAPH_LOGITS", 0)
    assert get_outputs(run_request(TransformersBackend(model), request, tokenizer)) == run_generate(
        model, request, tokenizer
    )
    assert cuda_graphs.RECORDER.capture_count == 0


def test_short_search_captures_no_graph(toy, monkeypatch):
    model, tokenizer = load_model(toy())
    monkeypatch.setattr(cuda_graphs, "RECORDER", FakeRecorder(fail_capture))
    run_request(
        TransformersBackend(model), create_request(tokenizer, max_length=search_loop.MIN_GRAPH_STEPS), tokenizer
    )
    assert cuda_graphs.RECORDER.capture_count == 0


@pytest.fixture
def recorder(monkeypatch):
    monkeypatch.setattr(cuda_graphs, "RECORDER", cuda_graphs.GraphRecorder())
    return cuda_graphs.RECORDER


@pytest.mark.gpu
@pytest.mark.parametrize("family", toys.FAMILIES)
def test_gpu_output_equals_generate(toy, recorder, family):
    model, tokenizer = load_model(toy(family, trained=True), "cuda")
    request = create_request(tokenizer, n_best=2)
    expected = run_generate(model, request, tokenizer)
    assert get_outputs(run_request(TransformersBackend(model, dtype=torch.float32), request, tokenizer)) == expected
    assert get_outputs(run_request(TransformersBackend(model), request, tokenizer))[:10:2] == expected[:10:2]
    assert recorder._graph is not None


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [None, torch.float16])
@pytest.mark.parametrize("kind", KINDS)
def test_gpu_graphs_give_the_eager_output(toy, recorder, kind, dtype):
    model, tokenizer = load_model(toy("mbart50"), "cuda")
    backend, request = create_backend_and_request(kind, model, tokenizer, dtype)
    actual = run_request(backend, request, tokenizer)
    assert recorder._graph is not None
    assert all(math.isfinite(hypothesis.log_probability) for hypothesis in actual)
    recorder.is_enabled = False
    assert actual == run_request(backend, request, tokenizer)


@pytest.mark.gpu
def test_gpu_is_usable_after_an_invalidated_capture(recorder, messages):
    counter = torch.zeros(1, device="cuda")
    step = recorder.run_and_capture(lambda: counter.add_(1).item(), [counter])
    step()
    assert counter.item() == 2
    assert "could not be captured" in messages.text
    assert torch.rand(4, device="cuda").max() < 1
    torch.cuda.empty_cache()
