"""Fine-tune T5 with `Seq2SeqTrainer` at its defaults, scoring dev after each epoch. Print the last dev chrF."""

import sys

import numpy as np
import transformers
from sacrebleu import corpus_chrf
from training import read_pairs


def main(model_name: str, data: str, device: str, score_only: str = "") -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(model_name)
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(model_name)
    pairs = {split: read_pairs(data, split) for split in ("train", "dev")}
    train, dev = (
        [
            dict(tokenizer(f"translate English to German: {source}", text_target=target))
            for source, target in split_pairs
        ]
        for split_pairs in pairs.values()
    )

    def compute_chrf(output) -> dict[str, float]:
        hypotheses = tokenizer.batch_decode(np.maximum(output.predictions, 0), skip_special_tokens=True)
        return {"chrf": corpus_chrf(hypotheses, [[target for _, target in pairs["dev"]]]).score}

    options = {"predict_with_generate": True, "generation_max_length": 256, "generation_num_beams": 1}
    args = transformers.Seq2SeqTrainingArguments(
        f"{data}/stock", use_cpu=device == "cpu", eval_strategy="epoch", **options
    )
    collator = transformers.DataCollatorForSeq2Seq(tokenizer, model)
    trainer = transformers.Seq2SeqTrainer(model, args, collator, train, dev, compute_metrics=compute_chrf)
    if score_only:
        trainer.evaluate()
    else:
        trainer.train()
    print([entry["eval_chrf"] for entry in trainer.state.log_history if "eval_chrf" in entry][-1])


if __name__ == "__main__":
    main(*sys.argv[1:])
