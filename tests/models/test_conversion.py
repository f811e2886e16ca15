import numpy as np
import pytest
import torch

from hf_lowres.decoding.backends.ctranslate2_backend import CTranslate2Backend
from hf_lowres.models.conversion import _quantize_weights, convert_to_ctranslate2
from hf_lowres.models.pretrained_model import LoadedModel
from hf_lowres.models.tokenization.translation_tokenizer import TranslationTokenizer
from hf_lowres.text.languages import Direction

from fixtures import toys


@pytest.mark.parametrize(("family", "norm_name"), [("mt5", "final_layer_norm"), ("mbart50", "layer_norm")])
def test_convert_to_ctranslate2_keeps_int8_precise_despite_an_outlier_channel(toy, family, norm_name, tmp_path):
    model = LoadedModel.load(toy(family, trained=True))
    network = model.model
    tokenizer = TranslationTokenizer(model.spec, Direction("en", "de"))
    # The same function as before, with one channel of the decoder state a thousand times as large.
    network.lm_head.weight = type(network.lm_head.weight)(network.lm_head.weight.detach().clone())
    network.lm_head.weight.data[:, 0] /= 1000
    for parameter in getattr(network.get_decoder(), norm_name).parameters():
        parameter.data[0] *= 1000
    sources, targets = map(list, zip(*toys.UNSEEN, strict=True))

    def score_conversion(precision):
        convert_to_ctranslate2(model, tmp_path / precision, precision)
        backend = CTranslate2Backend(tmp_path / precision)
        return np.concatenate(
            backend.compute_log_probabilities(
                tokenizer.encode_sources(sources), tokenizer.encode_targets(targets), tokenizer
            )
        )

    assert np.abs(score_conversion("int8") - score_conversion("float32")).mean() < 0.02


def test_quantized_weights_cannot_overflow_a_16_bit_pair_sum(toy):
    spec = LoadedModel.load(toy()).architecture.create_ctranslate2_spec()
    with torch.no_grad():
        _quantize_weights(spec)
    assert 2 * 255 * int(np.abs(spec.decoder.projection.weight).max()) < 2**15
