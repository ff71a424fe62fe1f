"""Tells which of a search's results are related to a message, and which only share a word with it."""

from hal_engine.plugins.quoting import Passage
from hal_engine.plugins.retrieval.index.contract import Ranking
from hal_engine.plugins.retrieval.terms import query_terms, terms

_PLEASANTRIES = frozenset(
    terms(
        """thanks thx cheers bye goodbye hello hi hey danke dank tschüss hallo merci bonjour salut revoir
        gracias hola adiós grazie ciao obrigado obrigada olá tchau bedankt спасибо привет пока 谢谢
        再见 你好 ありがとう こんにちは 감사합니다 شكرا مرحبا"""
    )
)
_GREETINGS = ("good morning", "good afternoon", "good evening", "good night", "see you")
_BESIDE_PLEASANTRIES = frozenset(
    terms(
        """ok okay great good nice perfect very much many lot all just now no again help helpful day morning
        afternoon evening night see soon later today vielen schön beaucoup au muchas mille muito большое"""
    )
)
_SAY_LITTLE = frozenset(terms("long much many often tell know need want get like use make take"))
"""Questions have these words whatever their subject."""
_REFERRING = frozenset(terms("it they them their that this these those one there same also too instead else"))


def is_pleasantry(message: str) -> bool:
    """Whether a message only greets, thanks or says goodbye."""
    words = {*query_terms(message)}
    greets = not words.isdisjoint(_PLEASANTRIES) or any(each in message.lower() for each in _GREETINGS)
    return greets and words <= _PLEASANTRIES | _BESIDE_PLEASANTRIES


def names_subject(message: str) -> bool:
    """Whether a message has a subject of its own, and no word that refers to an earlier one."""
    if message.lower().startswith(("and ", "what about", "how about")):
        return False
    return _REFERRING.isdisjoint(terms(message)) and len(_subject_terms(message)) >= 2


def stands_alone(message: str, best: Passage) -> bool:
    """Whether a message is no follow-up: it names a subject, and the best passage is about that."""
    subject = _subject_terms(message)
    return names_subject(message) and 3 * len(subject & _terms_of(best)) >= 2 * len(subject)


def close_in_words(ranking: Ranking, query: str, share: float) -> list[Passage]:
    """Keep the passages that come near the best score, and those that a lower score does not do justice.

    Such a passage is long but has every term that the best one has, or answers another part of the query.
    """
    if not share:
        return [*ranking]
    subject = _subject_terms(query) or {*query_terms(query)}
    kept: list[Passage] = []
    covered: set[str] = set()
    for passage, score in ranking.items():
        if not (shared := subject & _terms_of(passage)):
            continue
        if not kept:
            floor, in_best = share * score, shared
        is_part_of_best = shared < in_best and 2 * len(shared) <= len(in_best)
        is_new = not shared <= covered and score >= share * floor
        if (score >= floor and not is_part_of_best) or shared >= in_best or is_new:
            kept.append(passage)
            covered |= shared
    return kept


def close_in_meaning(ranking: Ranking, share: float) -> list[Passage]:
    """Cosines lie closer together than keyword scores, so one may fall only half as far below the best."""
    floor = max(ranking.values(), default=0) * (1 + share) / 2
    return [passage for passage, cosine in ranking.items() if not share or cosine >= floor or floor < 0]


def _subject_terms(text: str) -> set[str]:
    return {*query_terms(text)} - _SAY_LITTLE - _PLEASANTRIES


def _terms_of(passage: Passage) -> set[str]:
    return {*terms(f"{passage.heading}\n{passage.text}")}
