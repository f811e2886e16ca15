import json
from dataclasses import fields

import pytest

from hf_lowres.errors import UserError
from hf_lowres.models.manifest import MANIFEST_FILE, Manifest, Tags
from hf_lowres.text.languages import Direction

# Format 3, in the stored key order, with no default values.
STORED_CONTENT = {
    "format": 3,
    "directions": [{"src": "en", "tgt": "de", "source": "en_XX", "target": "de_DE", "prefix": "p"}],
    "base_model": "lab/base",
    "licence": "mit",
    "untrained": True,
    "unfamiliar": True,
    "trimmed": True,
    "added_tags": {"hch": "hch_XX"},
    "added_from": 7,
    "pieces": {"hch": {"ka": -1.5}},
    "scores": [{"pairs": 3}],
    "adapters": {"encoder-en": 1},
    "pivot": "fr",
    "pivots": 2,
    "domains": {"law": "Law"},
    "inline_terms": True,
    "window": 300,
    "phrase_based": True,
    "second_encoder": 0.5,
    "reader": True,
    "lm_weight": 0.1,
    "rare_bonus": 0.2,
    "deep_fusion": True,
}


def test_manifest_rewrites_a_stored_file_byte_for_byte(tmp_path):
    file = tmp_path / MANIFEST_FILE
    stored_bytes = (json.dumps(STORED_CONTENT, indent=2) + "\n").encode()
    file.write_bytes(stored_bytes)
    manifest = Manifest.read(tmp_path)
    assert manifest.directions == {Direction("en", "de"): Tags("en_XX", "de_DE", "p")}
    manifest.write(tmp_path)
    assert file.read_bytes() == stored_bytes


def test_to_dict_has_a_key_for_each_field_without_a_separate_file():
    # The language identifier and the components are stored in separate files.
    assert len(Manifest().to_dict()) == len(fields(Manifest)) - 2


@pytest.mark.parametrize("content", [{}, {"directions": [], "colour": 1}, {"directions": ["en-de"]}])
def test_read_rejects_invalid_content(tmp_path, content):
    (tmp_path / MANIFEST_FILE).write_text(json.dumps(content), encoding="utf-8")
    with pytest.raises(UserError, match=r"hf_lowres\.json is damaged"):
        Manifest.read(tmp_path)
