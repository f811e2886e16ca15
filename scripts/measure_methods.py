"""Compare each minor method with one control, from scratch, with equal initialization, step count and dropout.

python scripts/measure_methods.py OUT src=en tgt=de train=A dev=B test=C mono_src=D mono_tgt=E dictionary=F

The keys are recipe keys. Checkpoints are selected on dev. Finished runs are kept in OUT, so several processes can
divide the methods with --only. Test scores are printed only with --test, which is for use after all tuning.
"""

import argparse
from pathlib import Path

from hf_lowres import run
from hf_lowres.files import read_json
from hf_lowres.metrics.scores import compare_systems
from hf_lowres.recipes.catalog import find_recipe
from hf_lowres.recipes.recipe_loader import apply_overrides, parse_overrides, read_recipe

MONOLINGUAL_KEYS = ("mono_src", "mono_tgt")
MONO_TGT_KEYS = ("mono_tgt",)
ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
# It has the control's hidden size, which a model that is initialized from an encoder inherits.
SMALL_ENCODER = "google/bert_uncased_L-2_H-128_A-2"
REUSE_CONTROL_MODEL = {"stages.finetune": None}
PRETRAINED = {"stages.pretrain.use": "pretrain", "stages.tuning.use": "train"}
# Optimizer steps of each preparatory stage, as a fraction of those of the training on parallel data.
STEP_FRACTIONS = {"pretrain": 0.5, "language-model": 0.5, "gate": 0.15}


def select_stage(stage: str, removed_stage: str) -> dict:
    return {f"stages.{removed_stage}": None, "stages.finetune.data": ["train", stage]}


# By name: the recipe, its data keys other than the parallel data, and its options.
METHODS: dict[str, tuple[str, tuple[str, ...], dict]] = {
    "control": ("finetune", (), {}),
    "longer-control": ("finetune", (), {}),
    "r-drop": ("finetune", (), {"training.r_drop": 2.5}),
    "switchout": ("finetune", (), {"training.switchout": 0.8}),
    "piece-sampling": ("finetune", (), {"training.piece_sampling": 0.2}),
    "soft-words": ("finetune", (), {"training.soft_words": 0.15}),
    "word-noise": ("finetune", (), {"training.word_drop": 0.1, "training.word_mask": 0.1, "training.word_shuffle": 3}),
    "dictionary": ("finetune", ("dictionary",), {}),
    "substitution": ("augment", MONOLINGUAL_KEYS, select_stage("rare", "phrases")),
    "phrases": ("augment", (), select_stage("phrases", "rare")),
    "paraphrase": ("paraphrase", (), {}),
    **{
        name: ("pretrain", MONOLINGUAL_KEYS, {"stages.pretrain.objective": name}) for name in ("denoise", "mass", "mlm")
    },
    "mixed-pretrain": ("mixed-pretrain", MONOLINGUAL_KEYS, {}),
    "word-vectors": ("word-vectors", MONOLINGUAL_KEYS, {}),
    "frozen-vectors": ("word-vectors", MONOLINGUAL_KEYS, {"stages.vectors.frozen": True}),
    "vectors-and-denoise": ("word-vectors", MONOLINGUAL_KEYS, {"stages.finetune": None} | PRETRAINED),
    "reordering": ("multitask", (), {"stages.multitask.language_model": 0}),
    "bottom-lm": ("multitask", MONO_TGT_KEYS, {"stages.multitask.reordering": 0}),
    "shallow-fusion": ("lm-fusion", MONO_TGT_KEYS, REUSE_CONTROL_MODEL),
    "deep-fusion": ("deep-fusion", MONO_TGT_KEYS, REUSE_CONTROL_MODEL),
    "encoder-fused": ("pretrained-encoder", (), {"stages.encoder.encoder": ENCODER}),
    "encoder-start": (
        "pretrained-encoder",
        (),
        {"stages.encoder.encoder": SMALL_ENCODER, "stages.encoder.kind": "start"},
    ),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("keys", nargs="+")
    parser.add_argument("--only", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--test", action="store_true")
    arguments = parser.parse_args()
    common_keys = {"model": "scratch", "training.max_steps": 2000, "training.batch_tokens": 1024} | parse_overrides(
        arguments.keys
    )
    header = "| method | seconds | dev chrF |"
    method_names = arguments.only
    if arguments.test:
        header += " test chrF | test BLEU | p, for BLEU |"
        method_names = ["control", *method_names]
    print(header)
    control_hypotheses: list[str] = []
    for name in dict.fromkeys(method_names):
        recipe, data_keys, options = METHODS[name]
        keys = {
            key: value
            for key, value in common_keys.items()
            if key in data_keys or key not in (*MONOLINGUAL_KEYS, "dictionary")
        }
        if name == "longer-control":
            keys["training.max_steps"] = int(int(common_keys["training.max_steps"]) * (1 + STEP_FRACTIONS["pretrain"]))
        for stage in STEP_FRACTIONS.keys() & apply_overrides(read_recipe(find_recipe(recipe)), options)["stages"]:
            keys[f"stages.{stage}.training.max_steps"] = int(
                int(common_keys["training.max_steps"]) * STEP_FRACTIONS[stage]
            )
        if options is REUSE_CONTROL_MODEL:
            keys = {key: value for key, value in keys.items() if not key.startswith("training.")}
            keys["model"] = arguments.out / "control/model"
        result = run(recipe, keys | options, out=arguments.out / name)
        stages = result.metrics["stages"]
        if options is REUSE_CONTROL_MODEL:
            stages = read_json(arguments.out / "control/metrics.json")["stages"] + stages
        dev_score = [stage["chosen"]["score"] for stage in stages if "direction" in stage and "chosen" in stage][-1]
        # Fusion is tuned with beam search, so its gain over the first trial is added to the dev score.
        trial_scores = [entry["chrf"] for entry in stages[-1].get("tried", [{"chrf": 0}])]
        cells = [name, f"{result.metrics['seconds']:.0f}", f"{dev_score + max(trial_scores) - trial_scores[0]:.1f}"]
        if arguments.test:
            rows = [row for row in result.sentences if row["test"] == result.metrics["test"][0]["name"]]
            hypotheses, references = ([row[key] for row in rows] for key in ("after", "reference"))
            control_hypotheses = control_hypotheses or hypotheses
            comparison = compare_systems([control_hypotheses, hypotheses], references, result.metrics["tgt"])
            cells += [
                f"{comparison.scores[1]['chrf']:.1f}",
                f"{comparison.scores[1]['bleu']:.1f}",
                f"{comparison.p_values[1]['bleu']:.3f}",
            ]
        print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
