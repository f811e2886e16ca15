"""Train on in-domain and general-domain pairs, with a classifier that predicts the domain from the encoder states.

    accelerate launch examples/domain_discriminator.py --output_dir out \\
        --model Helsinki-NLP/opus-mt-en-de --src en --tgt de --train medical.tsv --dev dev.tsv --general news.tsv
"""

from dataclasses import dataclass

from transformers import HfArgumentParser

from hf_lowres import DomainDiscriminatorTrainer, TranslationArguments, load_corpus


@dataclass
class ScriptArguments:
    model: str
    src: str
    tgt: str
    train: str
    dev: str
    general: str


def main() -> None:
    script_args, args = HfArgumentParser((ScriptArguments, TranslationArguments)).parse_args_into_dataclasses()
    trainer = DomainDiscriminatorTrainer(
        script_args.model,
        args,
        train_dataset=load_corpus(script_args.train, script_args.src, script_args.tgt),
        eval_dataset=load_corpus(script_args.dev, script_args.src, script_args.tgt),
        general=load_corpus(script_args.general, script_args.src, script_args.tgt),
    )
    trainer.train()
    trainer.log_metrics("eval", trainer.evaluate())
    trainer.save_model(f"{args.output_dir}/model")
    trainer.accelerator.end_training()


if __name__ == "__main__":
    main()
