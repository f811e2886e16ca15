"""Turning sentence pairs into training tasks."""

from collections.abc import Sequence

from hf_lowres.corpus.table import TextColumn
from hf_lowres.decoding.strategies.word_lists import preprocess_sources
from hf_lowres.models.tokenization.translation_tokenizer import TranslationTokenizer
from hf_lowres.training.arguments import TranslationArguments
from hf_lowres.training.data.batch_sampler import compute_sampling_ratios
from hf_lowres.training.data.inputs import SentencePairs, SyntheticData, extract_pairs
from hf_lowres.training.data.noise import DEFAULT_NOISE, Noise
from hf_lowres.training.data.tasks import MAIN_MODEL, Task
from hf_lowres.training.extensions.factory import create_extensions
from hf_lowres.training.vocabulary_extension import Sides


class TaskBuilder:
    """Preprocesses and tokenizes pairs as translation will, and applies the extensions that `args` configure."""

    def __init__(self, args: TranslationArguments) -> None:
        self.extensions = create_extensions(args)
        self.noise = Noise(args.word_drop, args.word_mask, args.word_shuffle)

    def add_marker_characters(self, sides: Sides) -> Sides:
        """Append to the sources and the targets the characters that the extensions will insert there."""
        markers = zip(*(extension.get_marker_characters() for extension in self.extensions), strict=True)
        return [
            TextColumn.concatenate([side, [characters]]) if characters else side
            for side, characters in zip(sides, map("".join, markers), strict=True)
        ]

    def create_task(self, tokenizer: TranslationTokenizer, pairs: SentencePairs, model_name: str = MAIN_MODEL) -> Task:
        """Create a task without word noise."""
        sources = preprocess_sources(pairs.sources, tokenizer)
        for extension in self.extensions:
            sources = extension.transform_sources(sources, pairs, tokenizer.direction)
        task = Task.from_text(tokenizer, sources, pairs.targets, pairs.weights, model=model_name)
        for extension in self.extensions:
            task = extension.transform_task(task, pairs)
        return task

    def create_translation_tasks(
        self,
        tokenizer: TranslationTokenizer,
        pairs: SentencePairs,
        model_name: str = MAIN_MODEL,
        synthetic: Sequence[SyntheticData] = (),
        real_ratio: float | None = None,
    ) -> list[Task]:
        """Create a task for the real pairs, then one for each synthetic corpus. Their sampling ratios sum to 1.

        Args:
            tokenizer (`TranslationTokenizer`):
                Determines the direction.
            pairs (`SentencePairs`):
                The real pairs.
            model_name (`str`, *optional*):
                The model that the tasks train.
            synthetic (`Sequence[SyntheticData]`, *optional*):
                Corpora of other directions are skipped.
            real_ratio (`float`, *optional*):
                The sampling ratio of the real pairs. By default, the ratios follow the square roots of the sizes.
        """
        real_task = self.create_task(tokenizer, pairs, model_name)
        real_task.noise = self.noise.create_source_transform(tokenizer)
        tasks = [real_task]
        for data in synthetic:
            if data.pairs.direction != tokenizer.direction:
                continue
            data_tokenizer = tokenizer.with_synthetic_tag() if data.tagged else tokenizer
            task = self.create_task(data_tokenizer, extract_pairs(data.pairs, tokenizer.direction), model_name)
            task.noise = (DEFAULT_NOISE if data.noised else self.noise).create_source_transform(data_tokenizer)
            tasks.append(task)
        ratios = compute_sampling_ratios([task.sizes.sum() for task in tasks], real_ratio)
        for task, ratio in zip(tasks, ratios, strict=True):
            task.sampling_ratio = ratio
        return tasks
