"""Translate a test set without a glossary and with it, and print term accuracy, scores and time.

    python scripts/measure_glossary.py MODEL SRC TGT TEST GLOSSARY

The last row adds 100,000 entries that match nothing.
"""

import sys
import time

from hf_lowres import Translator
from hf_lowres.corpus.load import find_complete_pairs, parse_data, read_item
from hf_lowres.lexicon.terminology.glossary import Glossary
from hf_lowres.metrics.scores import compare_systems
from hf_lowres.text.languages import Direction


def main(model: str, src: str, tgt: str, test: str, glossary: str) -> None:
    direction = Direction.from_names(src, tgt)
    pairs, entries = (read_item(parse_data(data)[0], direction, "test") for data in (test, glossary))
    pairs = pairs.take(find_complete_pairs(pairs))
    terms = Glossary.read(glossary, direction)
    targets_by_source = {}
    for source, target in zip(*entries.sides, strict=True):
        targets_by_source.setdefault(source, []).append(target)
    large_glossary = {source: "; ".join(translations) for source, translations in targets_by_source.items()}
    large_glossary |= {f"the part{index} of": f"Teil{index}" for index in range(100_000)}
    Translator(model, src, tgt)(pairs.sources[0])
    outputs = {}
    seconds = {}
    for name, glossary_option in (("none", None), ("glossary", glossary), ("large glossary", large_glossary)):
        start_time = time.perf_counter()
        translator = Translator(model, src, tgt, glossary=glossary_option)
        outputs[name] = translator(pairs.sources)
        seconds[name] = time.perf_counter() - start_time
        print(name, dict(+translator.events), file=sys.stderr)
    comparison = compare_systems(list(outputs.values()), pairs.targets, tgt)
    for (name, hypotheses), scores, p_values in zip(
        outputs.items(), comparison.scores, comparison.p_values, strict=True
    ):
        term_accuracy = terms.compute_term_accuracy(pairs, hypotheses)
        print(
            f"{name}: {term_accuracy}, BLEU {scores['bleu']:.1f} (p = {p_values['bleu']:.3f}), "
            f"chrF {scores['chrf']:.1f}, speed {seconds['none'] / seconds[name]:.2f}x"
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
