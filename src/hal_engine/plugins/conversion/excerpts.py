"""Searches one long text, which has no index, for the passages that bear on a message."""

import math
from collections import Counter
from collections.abc import Sequence

from hal_engine.core.window import text_tokens
from hal_engine.plugins.quoting import Passage
from hal_engine.plugins.retrieval.chunking import chunk
from hal_engine.plugins.retrieval.terms import query_terms, terms

_TAG_TOKENS = 15


def excerpts(name: str, text: str, messages: Sequence[str], max_tokens: int) -> list[Passage]:
    """Return the best passages that fit, in the text's order. Spare room goes to the text's beginning.

    `messages` has the newest first, and each counts a third as much as the one before it.
    """
    passages = chunk(name, text, by_heading=True, size=min(max(max_tokens // 3, 100), 1_000))
    weights = {
        term: 3.0**-age for age, each in reversed([*enumerate(messages)]) for term in query_terms(each)
    }
    uses = [Counter(t for t in terms(f"{each.heading}\n{each.text}") if t in weights) for each in passages]
    having = Counter(term for counts in uses for term in counts)
    for term, count in having.items():
        weights[term] *= math.log((len(passages) + 1) / (count + 0.5))
    # This is BM25 for passages of one length.
    scores = [sum(weights[term] * n / (n + 1.2) for term, n in counts.items()) for counts in uses]
    chosen = []
    for number in sorted(range(len(passages)), key=lambda number: -scores[number]):
        passage = passages[number]
        max_tokens -= text_tokens(passage.source + passage.heading + passage.text) + _TAG_TOKENS
        if max_tokens < 0:
            break
        chosen.append(number)
    return [passages[number] for number in sorted(chosen)]
