"""Pool the training pairs of several domains, and print the fraction of the top-ranked pairs that are in DOMAIN.

    python scripts/measure_selection.py DATA SRC TGT DOMAIN [--embeddings]

DATA has a directory for each domain. The first 500 sources of DOMAIN are the in-domain sample, and are not in the
pool.
"""

import sys
import time
from pathlib import Path

import numpy as np

from hf_lowres.corpus.load import parse_data, read_item
from hf_lowres.lexicon.domain_language_model import compute_cross_entropy_differences
from hf_lowres.methods.domain_adaptation.selection import compute_domain_similarity
from hf_lowres.methods.mining.embeddings import load_encoder
from hf_lowres.methods.mining.stages import DEFAULT_ENCODER
from hf_lowres.text.languages import Direction


def main(data: str, src: str, tgt: str, domain: str, embeddings: str = "") -> None:
    sources = {
        directory.name: read_item(parse_data(directory / "train")[0], Direction.from_names(src, tgt), "train").sources
        for directory in sorted(Path(data).iterdir())
    }
    sample = sources[domain][:500]
    sample_set = set(sources[domain][:500])
    pool, is_in_domain = zip(
        *((source, name == domain) for name in sources for source in sources[name] if source not in sample_set),
        strict=True,
    )
    start_time = time.perf_counter()
    if embeddings:
        scores = compute_domain_similarity(*map(load_encoder(DEFAULT_ENCODER), (pool, sample)))
    else:
        scores = compute_cross_entropy_differences(pool, sample)
    top_is_in_domain = np.array(is_in_domain)[np.argsort(-scores)[: len(pool) // 4]]
    seconds = time.perf_counter() - start_time
    print(f"{top_is_in_domain.mean():.1%} of the top quarter, {np.mean(is_in_domain):.1%} of the pool, {seconds:.1f} s")


if __name__ == "__main__":
    main(*sys.argv[1:])
