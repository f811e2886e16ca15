"""Training a model to copy inline glossary terms (Dinu et al., 2019)."""

from collections.abc import Sequence
from dataclasses import replace

from hf_lowres.models.manifest import Manifest
from hf_lowres.text.languages import Direction
from hf_lowres.text.placeholders import TERM_MARKS
from hf_lowres.training.data.inputs import SentencePairs
from hf_lowres.training.extensions.base import TrainingExtension


class InlineTermExtension(TrainingExtension):
    """Implements `inline_terms`."""

    def get_marker_characters(self) -> tuple[str, str]:
        return TERM_MARKS if self.args.inline_terms else "", ""

    def transform_sources(self, sources: Sequence[str], pairs: SentencePairs, direction: Direction) -> Sequence[str]:
        if not self.args.inline_terms:
            return sources
        from hf_lowres.lexicon.terminology.inline_terms import add_inline_terms

        return add_inline_terms(sources, pairs.targets, direction, self.args.inline_terms, self.args.seed)

    def update_manifest(self, manifest: Manifest, model_name: str) -> Manifest:
        return replace(manifest, inline_terms=bool(self.args.inline_terms))
