"""The list of training extensions."""

from hf_lowres.training.arguments import TranslationArguments
from hf_lowres.training.extensions.augmentation import AugmentationExtension
from hf_lowres.training.extensions.base import TrainingExtension
from hf_lowres.training.extensions.curriculum import CurriculumExtension
from hf_lowres.training.extensions.documents import DocumentExtension
from hf_lowres.training.extensions.domain_discriminator import DomainExtension
from hf_lowres.training.extensions.inline_terms import InlineTermExtension
from hf_lowres.training.extensions.regularization import RegularizationExtension
from hf_lowres.training.extensions.stale_components import StaleComponentExtension

# The order determines the order of the objectives' parameters, which stored optimizer states depend on.
_EXTENSION_CLASSES = (
    StaleComponentExtension,
    InlineTermExtension,
    RegularizationExtension,
    DomainExtension,
    AugmentationExtension,
    DocumentExtension,
    CurriculumExtension,
)


def create_extensions(args: TranslationArguments) -> list[TrainingExtension]:
    """Create all extensions. A disabled one still removes from the manifest what the model no longer trains on."""
    return [extension_class(args) for extension_class in _EXTENSION_CLASSES]
