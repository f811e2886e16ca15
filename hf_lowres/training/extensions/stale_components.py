"""Removing the components of a model that further training invalidates."""

from hf_lowres.models.manifest import RARE_WORDS_FILE, remove_language_model
from hf_lowres.models.pretrained_model import LoadedModel
from hf_lowres.training.extensions.base import TrainingExtension


class StaleComponentExtension(TrainingExtension):
    """Removes a fused language model, and the rare-word replacements unless `rare_words` is set."""

    def prepare_model(self, model: LoadedModel) -> None:
        manifest = model.spec.manifest
        if not self.args.rare_words:
            # A word that was rare in other data may be frequent here, and a replaced word cannot be learned.
            manifest = manifest.with_component(RARE_WORDS_FILE, None)
        model.spec.manifest = remove_language_model(manifest, "training")
