"""Registry of stage classes by their `use` name. `auto` is registered separately, because it is composed of these."""

from hf_lowres.methods.augmentation.stages import ParaphraseStage, PhraseExtractionStage, SubstitutionStage
from hf_lowres.methods.backtranslation.iterative import IterativeBacktranslationStage
from hf_lowres.methods.backtranslation.offline import BacktranslationStage
from hf_lowres.methods.curriculum.stage import CurriculumStage
from hf_lowres.methods.distillation.stage import DistillationStage
from hf_lowres.methods.distillation.student import StudentStage
from hf_lowres.methods.domain_adaptation.mixing import DiscriminatorStage, MixingStage
from hf_lowres.methods.domain_adaptation.mutual_distillation import MutualDistillationStage
from hf_lowres.methods.domain_adaptation.selection import SelectionStage
from hf_lowres.methods.dual_learning.stage import DualLearningStage
from hf_lowres.methods.finetuning import FineTuningStage
from hf_lowres.methods.lm_fusion.pretrained_encoder import PretrainedEncoderStage
from hf_lowres.methods.lm_fusion.stages import DeepFusionStage, LanguageModelStage, ShallowFusionStage
from hf_lowres.methods.mining.stages import FilteringStage, MiningStage
from hf_lowres.methods.multilingual.stage import MultilingualStage
from hf_lowres.methods.multitask.stage import MultitaskStage
from hf_lowres.methods.pivoting import PivotStage
from hf_lowres.methods.pretraining.stage import PretrainingStage
from hf_lowres.methods.pretraining.word_vectors import WordVectorsStage
from hf_lowres.methods.transfer.new_language import AddLanguageStage
from hf_lowres.methods.transfer.parent_child import NewVocabularyStage, ParentStage
from hf_lowres.methods.unsupervised.anchoring import AnchoringStage, ViewFusionStage
from hf_lowres.methods.unsupervised.distillation import BiViewStage, SingleEncoderStage
from hf_lowres.methods.unsupervised.initialization import InitializationStage
from hf_lowres.methods.unsupervised.phrase_based import PhraseBasedStage, WordByWordStage
from hf_lowres.methods.unsupervised.stage import UnsupervisedStage
from hf_lowres.methods.word_lists import RareWordsStage, UntranslatedWordsStage
from hf_lowres.pipeline.stage import Stage

KINDS: dict[str, type[Stage]] = {
    "train": FineTuningStage,
    "add-language": AddLanguageStage,
    "backtranslate": BacktranslationStage,
    "iterate": IterativeBacktranslationStage,
    "dual": DualLearningStage,
    "mine": MiningStage,
    "filter": FilteringStage,
    "multilingual": MultilingualStage,
    "pivot": PivotStage,
    "distil": DistillationStage,
    "parent": ParentStage,
    "new-vocabulary": NewVocabularyStage,
    "mix": MixingStage,
    "curriculum": CurriculumStage,
    "discriminate": DiscriminatorStage,
    "select": SelectionStage,
    "take-turns": MutualDistillationStage,
    "rare-words": RareWordsStage,
    "untranslated": UntranslatedWordsStage,
    "word-by-word": WordByWordStage,
    "phrase-based": PhraseBasedStage,
    "word-vectors": WordVectorsStage,
    "pretrain": PretrainingStage,
    "start": InitializationStage,
    "unsupervised": UnsupervisedStage,
    "anchor": AnchoringStage,
    "fuse": ViewFusionStage,
    "bi-view": BiViewStage,
    "single-encoder": SingleEncoderStage,
    "language-model": LanguageModelStage,
    "deep-fusion": DeepFusionStage,
    "shallow-fusion": ShallowFusionStage,
    "pretrained-encoder": PretrainedEncoderStage,
    "multitask": MultitaskStage,
    "substitute": SubstitutionStage,
    "extract-phrases": PhraseExtractionStage,
    "paraphrase": ParaphraseStage,
    "student": StudentStage,
}
