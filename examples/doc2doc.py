"""Train on documents at every resolution. In the data files, a blank line ends a document.

    accelerate launch examples/doc2doc.py --output_dir out \\
        --model Helsinki-NLP/opus-mt-en-de --src en --tgt de --train train.tsv --dev dev.tsv
"""

from dataclasses import dataclass

from transformers import HfArgumentParser

from hf_lowres import Doc2DocTrainer, TranslationArguments, load_corpus


@dataclass
class ScriptArguments:
    model: str
    src: str
    tgt: str
    train: str
    dev: str


def main() -> None:
    script_args, args = HfArgumentParser((ScriptArguments, TranslationArguments)).parse_args_into_dataclasses()
    trainer = Doc2DocTrainer(
        script_args.model,
        args,
        train_dataset=load_corpus({"path": script_args.train, "documents": True}, script_args.src, script_args.tgt),
        eval_dataset=load_corpus({"path": script_args.dev, "documents": True}, script_args.src, script_args.tgt),
    )
    trainer.train()
    trainer.log_metrics("eval", trainer.evaluate())
    trainer.save_model(f"{args.output_dir}/model")
    trainer.accelerator.end_training()


if __name__ == "__main__":
    main()
