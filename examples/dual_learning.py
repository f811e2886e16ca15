"""Train both directions on parallel data and on round trips of monolingual data.

    accelerate launch examples/dual_learning.py --output_dir out \\
        --model Helsinki-NLP/opus-mt-en-de --reverse_model Helsinki-NLP/opus-mt-de-en --src en --tgt de \\
        --train train.tsv --dev dev.tsv --mono_src text.en --mono_tgt text.de
"""

from dataclasses import dataclass
from pathlib import Path

from transformers import HfArgumentParser

from hf_lowres import DualLearningTrainer, TranslationArguments, load_corpus


@dataclass
class ScriptArguments:
    model: str
    src: str
    tgt: str
    train: str
    dev: str
    mono_src: str
    mono_tgt: str
    reverse_model: str | None = None


def main() -> None:
    script_args, args = HfArgumentParser((ScriptArguments, TranslationArguments)).parse_args_into_dataclasses()
    trainer = DualLearningTrainer(
        script_args.model,
        args,
        train_dataset=load_corpus(script_args.train, script_args.src, script_args.tgt),
        eval_dataset=load_corpus(script_args.dev, script_args.src, script_args.tgt),
        reverse_model=script_args.reverse_model,
        mono_src=Path(script_args.mono_src).read_text(encoding="utf-8-sig").split("\n"),
        mono_tgt=Path(script_args.mono_tgt).read_text(encoding="utf-8-sig").split("\n"),
    )
    trainer.train()
    trainer.log_metrics("eval", trainer.evaluate())
    trainer.save_model(f"{args.output_dir}/model")
    if script_args.reverse_model:
        trainer.save_reverse_model(f"{args.output_dir}/reverse-model")
    trainer.accelerator.end_training()


if __name__ == "__main__":
    main()
