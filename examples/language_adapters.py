"""Train adapters for each language. The data prefix `corpus/train` stands for corpus/train.en, corpus/train.de, etc.

    accelerate launch examples/language_adapters.py --output_dir out \\
        --model facebook/mbart-large-50-many-to-many-mmt --src en --targets de fr --train corpus/train --dev corpus/dev
"""

from dataclasses import dataclass

from transformers import HfArgumentParser

from hf_lowres import LanguageAdapterTrainer, TranslationArguments, load_corpus


@dataclass
class ScriptArguments:
    model: str
    src: str
    targets: list[str]
    train: str
    dev: str
    adapter_rank: int = 32


def main() -> None:
    script_args, args = HfArgumentParser((ScriptArguments, TranslationArguments)).parse_args_into_dataclasses()
    trainer = LanguageAdapterTrainer(
        script_args.model,
        args,
        train_dataset=[load_corpus(script_args.train, script_args.src, tgt) for tgt in script_args.targets],
        eval_dataset=[load_corpus(script_args.dev, script_args.src, tgt) for tgt in script_args.targets],
        adapters=script_args.adapter_rank,
    )
    trainer.train()
    trainer.log_metrics("eval", trainer.evaluate())
    trainer.save_model(f"{args.output_dir}/model")
    trainer.accelerator.end_training()


if __name__ == "__main__":
    main()
