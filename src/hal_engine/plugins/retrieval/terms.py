"""Turns text in any script into the terms that BM25 counts. Both kinds of index use these."""

import re
import unicodedata
from collections.abc import Iterator
from itertools import pairwise

import regex
from Stemmer import Stemmer  # type: ignore[import-not-found]

MAX_TERM_CHARS = 64
MAX_QUERY_TERMS = 128

_PIECE = re.compile(r"([0-9A-Za-z]++)(?![^\0-\x7f])|((?:[0-9A-Za-z]*+[^\0-\x7f]++[0-9A-Za-z]*+[ ,.]*)+)")
"""Either an ASCII word, or a stretch of words that each have some other character."""
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}ー\p{Hangul}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
_WORD = r"\p{L}\p{N}\p{M}"
_RUN = regex.compile(rf"([[{_WORD}]&&[{_UNSPACED}]]+)|([[{_WORD}]--[{_UNSPACED}]]+)", regex.V1)
_LETTER = regex.compile(r"\X")
_HAN = regex.compile(r"\p{Han}")
# Accents, invisible characters and the optional vowels of Hebrew and Arabic. Other marks change a word.
_IGNORED = regex.compile(r"[\u0300-\u036f\u0591-\u05bd\u05c1\u05c2\u064b-\u0652\u0640\p{DI}]")
_PLAIN = str.maketrans({"ø": "o", "ł": "l", "đ": "d", "\u0131": "i", "æ": "ae", "œ": "oe"})

# In a small collection BM25 cannot learn that these say nothing, and every question would match.
_STOP_WORDS = frozenset(
    """a about am an and any are as at be been but by can could d did do does for from had has have he her
    him his how i if in into is it its ll m me my of on or our please re s she should so t than that the
    their them then there these they this those to us ve was we were what when where which who why will with
    would you your 的 了 是 在 我 你 他 她 它 们 有 和 吗 呢 这 那 什 么 什么 です ます すか""".split()  # noqa: SIM905
)


def terms(text: str) -> list[str]:
    """Return a text's terms, which hold no ASCII punctuation.

    Case, accents, Unicode forms and English endings make no difference to them.
    """
    return _stems(_words(text))


def query_terms(query: str) -> list[str]:
    """Return each of a query's terms once, without the commonest words.

    If there are too many, those at both ends are kept, since a long message has its question there.
    """
    found = list(dict.fromkeys(_stems([word for word in _words(query) if word not in _STOP_WORDS])))
    half = MAX_QUERY_TERMS // 2
    return found[:half] + found[half:][-half:]


def _words(text: str) -> list[str]:
    """An ASCII word needs none of Unicode's rules, which are slow."""
    words = []
    for ascii_word, others in _PIECE.findall(text):
        if ascii_word:
            words.append(ascii_word[:MAX_TERM_CHARS].lower())
        else:
            words += _unicode_words(others)
    return words


def _unicode_words(text: str) -> Iterator[str]:
    for unspaced, word in _RUN.findall(_folded(text)):
        if word:
            yield word[:MAX_TERM_CHARS]
        elif len(letters := _LETTER.findall(unspaced)) == 1:
            yield unspaced[:MAX_TERM_CHARS]
        else:
            # Overlapping pairs find words without a dictionary. One Han character is often a word too.
            yield from ((first + second)[:MAX_TERM_CHARS] for first, second in pairwise(letters))
            yield from _HAN.findall(unspaced)


def _folded(text: str) -> str:
    apart = unicodedata.normalize("NFKD", text).casefold()
    return unicodedata.normalize("NFC", _IGNORED.sub("", apart)).translate(_PLAIN)


def _stems(words: list[str]) -> list[str]:
    return list(Stemmer("english", 0).stemWords(words))  # Threads cannot share a stemmer.
