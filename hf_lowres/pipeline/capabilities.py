"""The static properties of a kind of stage that the pipeline acts on."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class StageCapabilities:
    """Declared as `Stage.capabilities`. A subclass's value replaces that of its base class as a whole.

    Args:
        provides_training_pairs (`bool`, *optional*, defaults to `False`):
            The stage outputs human translations, which are used as `train` if the recipe has none.
        requires_parallel_data (`bool`, *optional*, defaults to `True`):
            A recipe with this stage needs `train`, at least as the source of the dev and test splits.
        accepts_any_language_pair (`bool`, *optional*, defaults to `False`):
            The stage's data may have other languages than `src` and `tgt`.
        is_multilingual (`bool`, *optional*, defaults to `False`):
            The output model translates all directions of the stage's data.
        may_use_reverse_model (`bool`, *optional*, defaults to `False`):
            The stage uses a reverse model if `mono_tgt` is set, and trains one from scratch if none is available.
        is_inference_only (`bool`, *optional*, defaults to `False`):
            The output model cannot be trained further, so the stage must be the last.
        exports_model (`bool`, *optional*, defaults to `False`):
            If the stage is the last, the output model is also exported to CTranslate2.
        may_degrade_model (`bool`, *optional*, defaults to `False`):
            The stage may lower the score in the run's direction. Later stages then select checkpoints against a weaker
            model, so the pipeline compares the final model with the initial one on dev.
        holds_out_general_test (`bool`, *optional*, defaults to `False`):
            A test set is held out of `general`, to measure forgetting outside the domain.
        uses_monolingual_vocabulary (`bool`, *optional*, defaults to `False`):
            A model that is trained from scratch learns its vocabulary from the monolingual data too.
    """

    provides_training_pairs: bool = False
    requires_parallel_data: bool = True
    accepts_any_language_pair: bool = False
    is_multilingual: bool = False
    may_use_reverse_model: bool = False
    is_inference_only: bool = False
    exports_model: bool = False
    may_degrade_model: bool = False
    holds_out_general_test: bool = False
    uses_monolingual_vocabulary: bool = False
