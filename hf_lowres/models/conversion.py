"""Conversion of a model to a CTranslate2 directory."""

from pathlib import Path
from typing import Any

import torch
from ctranslate2.specs.model_spec import visit_spec

from hf_lowres.files import write_json
from hf_lowres.models.architectures.architecture_spec import create_architecture_spec
from hf_lowres.models.model_directory import CONVERTED_CONFIG_FILE
from hf_lowres.models.pretrained_model import LoadedModel
from hf_lowres.models.vocabulary import Vocabulary

# On x86 without VNNI, two products of an activation (0 to 255) and a weight are summed in 16 bits, with saturation.
# This is the largest weight for which that sum always fits: 2 * 255 * 64 < 2**15. CTranslate2's own range is 127.
_INT8_RANGE = 64
# The largest gain of the final layer norm over its median, from which a channel counts as an outlier.
_OUTLIER_GAIN_RATIO = 4


@torch.no_grad()
def convert_to_ctranslate2(model: LoadedModel, output_directory: Path, precision: str) -> None:
    """Write a CTranslate2 model with its tokenizer, configuration and manifest.

    Args:
        model: The model to convert. Active adapters are merged into a copy.
        output_directory: The directory to create. It must not exist.
        precision: `"int8"` or `"float32"`.
    """
    model.require_single_encoder("CTranslate2")
    spec = model.spec
    needs_copy = model.has_adapter or model.model.device.type != "cpu"
    network = model.create_merged_copy().cpu() if needs_copy else model.model
    converted = create_architecture_spec(network).create_ctranslate2_spec()
    if precision == "int8":
        _balance_output_channels(converted.decoder)
        _quantize_weights(converted)

    tokens = spec.vocabulary.list_tokens(len(network.lm_head.weight))
    converted.register_source_vocabulary(tokens)
    converted.register_target_vocabulary(tokens)
    start_id = spec.decoder_start_id
    converted.config.decoder_start_token = None if start_id is None else tokens[start_id]
    converted.config.bos_token = converted.config.eos_token = tokens[spec.eos_id]
    converted.config.unk_token = tokens[spec.vocabulary.unk_id]
    converted.validate()
    converted.optimize()

    output_directory.mkdir()
    converted.save(str(output_directory))
    public_config = {key: value for key, value in spec.config.items() if key[0] != "_"}
    write_json(output_directory / CONVERTED_CONFIG_FILE, public_config)
    Vocabulary.save(model.tokenizer, output_directory)
    spec.manifest.write(output_directory)


def _balance_output_channels(decoder_spec: Any) -> None:
    """Move part of each channel's scale from the final layer norm into the output layer (Xiao et al., 2023).

    Each decoder state is rounded to int8 by its largest channel. T5 has channels a hundred times the median, so the
    others lose nearly all their precision. Dividing channel j by sqrt(|gain_j| / rms(W[:, j])), and multiplying
    column j of W by the same, leaves the logits unchanged. It unties W from the embeddings, so it is done only
    where there are such outliers.
    """
    norm = getattr(decoder_spec, "layer_norm", None)
    if norm is None:
        return
    gains = norm.gamma.abs()
    weight = decoder_spec.projection.weight
    if gains.max() <= _OUTLIER_GAIN_RATIO * gains.median():
        return
    column_rms = torch.linalg.vector_norm(weight, dim=0) / len(weight) ** 0.5
    scales = (gains.clamp_min(0.01 * gains.median()) / column_rms.clamp_min(1e-6)).sqrt()
    norm.gamma = norm.gamma / scales
    if isinstance(getattr(norm, "beta", None), torch.Tensor):
        norm.beta = norm.beta / scales
    decoder_spec.projection.weight = weight * scales


def _quantize_weights(model_spec: Any) -> None:
    """Quantize each matrix to int8, row by row. CTranslate2's quantizer would rescale the loaded model in place."""
    # Keyed by address, so that tied weights stay shared. The entry keeps the tensor, and so its address, alive.
    cache: dict[int, tuple[torch.Tensor, Any, Any]] = {}

    def quantize_layer(layer: Any, name: str, weight: Any) -> None:
        if name.endswith("/weight") and hasattr(layer, "weight_scale") and isinstance(weight, torch.Tensor):
            if weight.data_ptr() not in cache:
                row_maxima = torch.linalg.vector_norm(weight, torch.inf, dim=1)
                scale = _INT8_RANGE / torch.where(row_maxima > 1e-30, row_maxima, 1.0)
                quantized = (weight * scale.unsqueeze(1)).round_().to(torch.int8)
                cache[weight.data_ptr()] = (weight, quantized.numpy(), scale.numpy())
            _, layer.weight, layer.weight_scale = cache[weight.data_ptr()]

    visit_spec(model_spec, quantize_layer)
