"""Editable subword models, in SentencePiece's format and in that of the tokenizers library."""

import base64
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping
from functools import cached_property, lru_cache
from itertools import pairwise
from pathlib import Path
from typing import Any

from sentencepiece import SentencePieceNormalizer, SentencePieceProcessor, set_min_log_level

from hf_lowres.files import read_json, write_json
from hf_lowres.models.tokenization.subwords import WORD_START, protos

# A unigram score below that of any other segmentation, so that the encoder never selects the subword.
_DECODE_ONLY_SCORE = -1000.0


@lru_cache(2)
def _remove_normalization_rules(charsmap: bytes, characters: frozenset[str]) -> bytes:
    set_min_log_level(2)
    rules = SentencePieceNormalizer(normalizer_spec=protos.NormalizerSpec(precompiled_charsmap=charsmap)).decompile()
    kept_rules = [rule for rule in rules if characters.isdisjoint(rule[0])]
    serialized = SentencePieceNormalizer(norm_map=kept_rules).serialized_normalizer_spec() if kept_rules else b""
    return protos.NormalizerSpec.FromString(serialized).precompiled_charsmap


class SubwordModel(ABC):
    """The segmentation model of a tokenizer. Edits take effect on `save`.

    Attributes:
        subwords: The subwords that the encoder can produce.
        charsmap: SentencePiece's precompiled normalization rules.
        is_bpe: `True` for BPE, and `False` for a unigram model.
    """

    subwords: set[str]
    charsmap: bytes
    is_bpe: bool

    @cached_property
    def _normalizer(self) -> Any:
        normalizer_spec = protos.NormalizerSpec(precompiled_charsmap=self.charsmap)
        flags: dict = dict.fromkeys(["add_dummy_prefix", "escape_whitespaces", "remove_extra_whitespaces"], False)
        return SentencePieceNormalizer(normalizer_spec=normalizer_spec, **flags)

    def normalize_text(self, text: str) -> str:
        """Apply the normalization rules of the unedited model."""
        return self._normalizer.normalize(text) if self.charsmap else text

    def disable_normalization(self, characters: Iterable[str]) -> None:
        """Remove the normalization rules that change any of `characters`."""
        if changed := frozenset(character for character in characters if self.normalize_text(character) != character):
            self.charsmap = _remove_normalization_rules(self.charsmap, changed)

    def add_subwords(
        self, scores: Mapping[str, float | None], segmentations: Mapping[str, list[str]], new_characters: set[str]
    ) -> list[str]:
        """Add subwords that each contain a new character.

        Args:
            scores: The unigram score of each subword. `None` is the lowest existing score.
            segmentations: Each subword's segmentation into existing subwords and new characters.
            new_characters: The characters that are being added.

        Returns:
            The added subwords, including the intermediate results of BPE merges.
        """
        merges = _derive_merges([segmentations[subword] for subword in scores], new_characters) if self.is_bpe else []
        added = dict.fromkeys(map("".join, merges)) | dict(scores)
        added = {subword: score for subword, score in added.items() if subword not in self.subwords}
        self._append_subwords(added, merges)
        self.subwords.update(added)
        return list(added)

    def find_required_subwords(self, subwords: Collection[str]) -> set[str]:
        """Return `subwords` and, for BPE, all subwords that they may be merged from."""
        if not self.is_bpe:
            return set(subwords)
        substrings = (
            subword[start:end] for subword in subwords for end in range(len(subword) + 1) for start in range(end)
        )
        return self.subwords.intersection(substrings).union(subwords)

    @abstractmethod
    def tokenize(self, text: str) -> list[str]:
        """Segment `text` with the unedited model. It must consist of known characters, with `▁` for a space."""

    @abstractmethod
    def replace_subwords(self, scores: Mapping[str, float]) -> None:
        """Replace all subwords with the keys of `scores`. For BPE, a higher score merges first."""

    @abstractmethod
    def _append_subwords(self, scores: dict[str, float | None], merges: list[tuple[str, str]]) -> None: ...

    @abstractmethod
    def save(self, ids: Mapping[str, int], special_tokens: Collection[str], decode_only: Collection[str]) -> None:
        """Overwrite the model's file.

        Args:
            ids: The complete new vocabulary.
            special_tokens: The added special tokens.
            decode_only: Subwords that can be decoded, but that the encoder never produces.
        """


def _derive_merges(segmentations: Iterable[list[str]], new_characters: set[str]) -> list[tuple[str, str]]:
    """Return BPE merges, in priority order, that join each segmentation into one subword."""
    ranks: dict[tuple[str, str], int] = {}
    for segmentation in segmentations:
        parts = list(segmentation)
        while len(parts) > 1:
            # Two existing subwords never merge, because that would change text without any new character.
            candidates = [
                (index, pair)
                for index, pair in enumerate(pairwise(parts))
                if not new_characters.isdisjoint("".join(pair))
            ]
            index, pair = min(candidates, key=lambda candidate: ranks.get(candidate[1], len(ranks)))
            ranks.setdefault(pair, len(ranks))
            parts[index : index + 2] = ["".join(pair)]
    return list(ranks)


class SentencePieceSubwordModel(SubwordModel):
    """The SentencePiece model in `file`, as used by Marian and M2M100. Their token ids are in vocab.json."""

    def __init__(self, file: Path) -> None:
        self._file = file
        self._model = protos.ModelProto.FromString(file.read_bytes())
        self.subwords = {entry.piece for entry in self._model.pieces if entry.type == entry.NORMAL}
        self.charsmap = self._model.normalizer_spec.precompiled_charsmap
        self.is_bpe = self._model.trainer_spec.model_type == self._model.trainer_spec.BPE
        self.is_trimmed = False

    @cached_property
    def _segmenter(self) -> Any:
        """The unedited model, without normalization."""
        model = protos.ModelProto.FromString(self._file.read_bytes())
        model.normalizer_spec.CopyFrom(protos.NormalizerSpec(add_dummy_prefix=False, remove_extra_whitespaces=False))
        return SentencePieceProcessor(model_proto=model.SerializeToString())

    def tokenize(self, text: str) -> list[str]:
        return self._segmenter.encode(text.replace(WORD_START, " "), out_type=str)

    def replace_subwords(self, scores: Mapping[str, float]) -> None:
        reserved_entries = [entry for entry in self._model.pieces if entry.type not in (entry.NORMAL, entry.UNUSED)]
        self._model.ClearField("pieces")
        self._model.pieces.extend(reserved_entries)
        reserved_tokens = {entry.piece for entry in reserved_entries}
        for subword, score in scores.items():
            if subword not in reserved_tokens:
                self._model.pieces.add(piece=subword, score=score)

    def _append_subwords(self, scores: dict[str, float | None], merges: list[tuple[str, str]]) -> None:
        min_score = min(entry.score for entry in self._model.pieces if entry.type == entry.NORMAL)
        for rank, (subword, score) in enumerate(scores.items(), 1):
            # In BPE, the score is the merge priority.
            self._model.pieces.add(piece=subword, score=min_score - rank if self.is_bpe else score or min_score)

    def save(self, ids: Mapping[str, int], special_tokens: Collection[str], decode_only: Collection[str]) -> None:
        model = self._model
        if self.is_trimmed:
            kept_entries = [
                entry for entry in model.pieces if entry.piece in ids or entry.type not in (entry.NORMAL, entry.UNUSED)
            ]
            model.ClearField("pieces")
            model.pieces.extend(kept_entries)
        existing_tokens = {entry.piece for entry in model.pieces}
        min_score = min(entry.score for entry in model.pieces)
        for subword in decode_only:
            if subword not in existing_tokens:
                model.pieces.add(piece=subword, score=min_score - 1, type="UNUSED")
        model.normalizer_spec.precompiled_charsmap = self.charsmap
        self._file.write_bytes(model.SerializeToString())


class TokenizersSubwordModel(SubwordModel):
    """The tokenizer.json at `file`, as used by mBART, NLLB and T5."""

    def __init__(self, file: Path) -> None:
        self._file = file
        self._content = read_json(file)
        model = self._content["model"]
        normalizer = self._content["normalizer"] or {}
        self.is_bpe = model["type"] == "BPE"
        self._scores: dict[str, float] = dict(model["vocab"])
        self.subwords = {subword for subword, score in self._scores.items() if score > _DECODE_ONLY_SCORE}
        self._charsmap_step: dict = next(
            (step for step in normalizer.get("normalizers", [normalizer]) if _is_charsmap(step)), {}
        )
        self.charsmap = base64.b64decode(self._charsmap_step.get("precompiled_charsmap") or "")

    @cached_property
    def _segmenter(self) -> Any:
        """The unedited model, without normalization."""
        from tokenizers import Tokenizer

        return Tokenizer.from_file(str(self._file)).model

    def tokenize(self, text: str) -> list[str]:
        return [token.value for token in self._segmenter.tokenize(text)]

    def replace_subwords(self, scores: Mapping[str, float]) -> None:
        self._scores = {token["content"]: 0.0 for token in self._content["added_tokens"]} | dict(scores)
        if self.is_bpe:
            subwords = sorted(scores, key=lambda subword: -scores[subword])
            splits = ([subword[:index], subword[index:]] for subword in subwords for index in range(1, len(subword)))
            self._content["model"]["merges"] = [pair for pair in splits if all(part in scores for part in pair)]

    def _append_subwords(self, scores: dict[str, float | None], merges: list[tuple[str, str]]) -> None:
        min_score = min(self._scores[subword] for subword in self.subwords)
        self._scores |= {subword: score or min_score for subword, score in scores.items()}
        if merges:
            self._content["model"]["merges"] += map(list, merges)

    def save(self, ids: Mapping[str, int], special_tokens: Collection[str], decode_only: Collection[str]) -> None:
        content = self._content
        model = content["model"]
        # Added tokens go into the model's vocabulary too, because Transformers renumbers any others from its end.
        if self.is_bpe:
            model["vocab"] = dict(ids)
            model["merges"] = [pair for pair in model["merges"] if all(part in ids for part in (*pair, "".join(pair)))]
        else:
            model["unk_id"] = ids[model["vocab"][model["unk_id"]][0]]
            model["vocab"] = [[token, self._scores.get(token, _DECODE_ONLY_SCORE)] for token in ids]
        added_tokens = {token["content"]: token for token in content["added_tokens"]}
        flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
        content["added_tokens"] = [
            added_tokens.get(token, flags) | {"id": token_id, "content": token}
            for token, token_id in ids.items()
            if token in added_tokens or token in special_tokens
        ]
        for entry in (content["post_processor"] or {}).get("special_tokens", {}).values():
            entry["ids"] = [ids[token] for token in entry["tokens"]]
        if self._charsmap_step:
            self._charsmap_step["precompiled_charsmap"] = base64.b64encode(self.charsmap).decode()
        write_json(self._file, content)


def _is_charsmap(step: Mapping[str, Any]) -> bool:
    return step.get("type") == "Precompiled"
