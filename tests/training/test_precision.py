import pytest
import torch

from hf_lowres.training.runtime.precision import get_default_precision


@pytest.mark.parametrize(
    ("has_instructions", "aten_capability", "onednn_allows", "expected"),
    [
        (True, "AVX512", True, "bf16"),
        (True, "AVX2", True, "no"),
        (True, "AVX512", False, "no"),
        (False, "AVX512", True, "no"),
    ],
)
def test_get_default_precision_is_bf16_only_if_all_kernels_support_it(
    monkeypatch, has_instructions, aten_capability, onednn_allows, expected
):
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: True)
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: has_instructions)
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: aten_capability)
    monkeypatch.setattr(torch.ops.mkldnn, "_is_mkldnn_bf16_supported", lambda: onednn_allows, raising=False)
    assert get_default_precision("cpu", hidden_size=512, supports_fp16=True) == expected
