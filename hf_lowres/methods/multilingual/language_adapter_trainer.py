"""`LanguageAdapterTrainer`."""

from hf_lowres.methods.multilingual.multilingual_trainer import MultilingualTrainer
from hf_lowres.training.trainer_signature import public_trainer


@public_trainer
class LanguageAdapterTrainer(MultilingualTrainer):
    """Trains LoRA adapters for each language on a frozen base model, with online back-translation.

    Each language has an encoder adapter and a decoder adapter, so any source combines with any target. Directions
    without parallel data are trained on pairs that the model generates during training.

    Args:
        online (`str`, *optional*, defaults to `"paired"`):
            Online back-translation for the directions without pairs: `"none"`, `"paired"` or `"target"`.
        adapters (`int`, *optional*, defaults to `32`):
            The rank of each language's adapters.
    """

    default_adapter_rank = 32
    default_online = "paired"
