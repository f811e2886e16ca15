"""`CurriculumTrainer`."""

from hf_lowres.models.pretrained_model import LoadedModel
from hf_lowres.training.arguments import TranslationArguments
from hf_lowres.training.trainer_signature import public_trainer
from hf_lowres.training.translation_trainer import TranslationTrainer


@public_trainer
class CurriculumTrainer(TranslationTrainer):
    """Trains on the easiest pairs first, by default those whose loss declines fastest (Xu et al., 2020).

    The fraction of pairs follows the dev score if `args.reference_score` is set, and otherwise the square root of the
    step. The sampling is in `training/extensions/curriculum.py`, because every trainer takes `args.curriculum`.
    """

    def resolve_arguments(self, args: TranslationArguments, model: LoadedModel) -> TranslationArguments:
        args.curriculum = args.curriculum or "decline"
        args.competence = args.competence or ("sqrt" if args.reference_score is None else "score")
        return args
