"""Print the tokens per second of plain fine-tuning and of four methods, as JSON."""

import json
import sys

from training import Stopwatch, create_rows, read_pairs

import hf_lowres

WARM_UP_STEP_COUNT = 2
STEP_COUNT = 12


def main(model: str, data: str, work_directory: str, device: str) -> None:
    rows = create_rows(read_pairs(data)[:4000])
    speeds = {}
    documents = [row | {"document": index // 8} for index, row in enumerate(rows)]
    variants = {
        "plain": (hf_lowres.TranslationTrainer, rows, {}, {}),
        "adapters": (hf_lowres.MultilingualTrainer, rows, {}, {"adapters": 32}),
        "discriminator": (hf_lowres.DomainDiscriminatorTrainer, rows[:2000], {}, {"general": rows[2000:]}),
        "Doc2Doc": (hf_lowres.Doc2DocTrainer, documents, {}, {}),
        "curriculum, by rarity": (hf_lowres.CurriculumTrainer, rows, {"curriculum": "rarity"}, {}),
    }
    for name, (trainer_class, train_rows, arguments, options) in variants.items():
        common_options = {"use_cpu": device == "cpu", "save_strategy": "no", "max_steps": STEP_COUNT}
        common_options["batch_tokens"] = 2048 if device == "cpu" else 8192
        trainer = trainer_class(
            model,
            hf_lowres.TranslationArguments(work_directory, **common_options, **arguments),
            train_rows,
            src="en",
            tgt="de",
            **options,
        )
        seconds = Stopwatch.time_training(trainer, WARM_UP_STEP_COUNT)
        speeds[name] = sum(map(trainer.batch_sampler.count_tokens, range(WARM_UP_STEP_COUNT, STEP_COUNT))) / seconds
    print(json.dumps(speeds))


if __name__ == "__main__":
    main(*sys.argv[1:])
