"""`Doc2DocTrainer`."""

import numpy as np

from hf_lowres.errors import UserError
from hf_lowres.models.pretrained_model import LoadedModel
from hf_lowres.training.arguments import TranslationArguments
from hf_lowres.training.data.inputs import SentencePairs
from hf_lowres.training.data.tasks import Task
from hf_lowres.training.trainer_signature import public_trainer
from hf_lowres.training.translation_trainer import TranslationTrainer


@public_trainer
class Doc2DocTrainer(TranslationTrainer):
    """Trains on every resolution of each document (Sun et al., 2022), or with `args.documents="single"` on whole ones.

    A document is a sequence of consecutive rows with the same value in the `document` column. Rows without a value are
    plain sentence pairs. The segmentation is in `training/extensions/documents.py`, because every trainer takes
    `args.documents`.
    """

    def resolve_arguments(self, args: TranslationArguments, model: LoadedModel) -> TranslationArguments:
        args.documents = args.documents or "multi"
        return args

    def create_tasks(self, pairs: SentencePairs) -> list[Task]:
        if not np.any(pairs.follows):
            raise UserError("Doc2DocTrainer needs a `document` column, which load_corpus creates from `documents`.")
        return super().create_tasks(pairs)
