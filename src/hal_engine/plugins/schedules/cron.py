"""Turns a cron expression, as people type or paste it, into the five fields that cronsim reads."""

import re
import unicodedata

_MAX_CHARS = 500
_SHORTHANDS = {
    "@HOURLY": "0 * * * *",
    "@DAILY": "0 0 * * *",
    "@MIDNIGHT": "0 0 * * *",
    "@WEEKLY": "0 0 * * 0",
    "@MONTHLY": "0 0 1 * *",
    "@YEARLY": "0 0 1 1 *",
    "@ANNUALLY": "0 0 1 1 *",
}
_WEEKDAYS = ("SUNDAY", "MONDAY", "TUESDAY", "WEDNESDAY", "THURSDAY", "FRIDAY", "SATURDAY")
_MONTHS = (
    *("JANUARY", "FEBRUARY", "MARCH", "APRIL", "MAY", "JUNE"),
    *("JULY", "AUGUST", "SEPTEMBER", "OCTOBER", "NOVEMBER", "DECEMBER"),
)
_FIELDS = (
    (range(60), ()),
    (range(24), ()),
    (range(1, 32), ()),
    (range(1, 13), _MONTHS),
    (range(7), _WEEKDAYS),
)
"""Each field's values, and their names if they have any."""
_LOOKALIKES = {
    "\N{IDEOGRAPHIC COMMA}": ",",
    "\N{ARABIC COMMA}": ",",
    "\N{ARABIC QUESTION MARK}": "?",
    "\N{ASTERISK OPERATOR}": "*",
    "\N{MINUS SIGN}": "-",
    "\N{KATAKANA-HIRAGANA PROLONGED SOUND MARK}": "-",
}
_QUOTES = "\"'`\u2018\u2019\u201c\u201d "
_FIVE_FIELDS = "cron must have five fields: minute, hour, day of month, month and day of week"


def standard_cron(typed: str) -> str:
    """Return the expression in standard form. Raises ValueError if its fields cannot be told apart."""
    if len(typed) > _MAX_CHARS:
        raise ValueError(f"cron may have {_MAX_CHARS} characters")
    text = "".join(map(_plain, unicodedata.normalize("NFKC", typed))).upper()
    text = re.sub(r" ?([,-]) ?", r"\1", " ".join(text.split())).strip(_QUOTES)
    fields = _five_of(_SHORTHANDS.get(text, text).split())
    for day in 2, 4:
        fields[day] = "*" if fields[day] == "?" else fields[day]
    return " ".join(
        ",".join(_term(term, values, names) for term in field.split(","))
        for field, (values, names) in zip(fields, _FIELDS, strict=True)
    )


def _plain(character: str) -> str:
    """Return the ASCII form of a digit or a sign of any script, and nothing for an invisible mark."""
    if character.isdecimal():
        return str(int(character))
    return {"Pd": "-", "Cf": ""}.get(unicodedata.category(character), _LOOKALIKES.get(character, character))


def _five_of(fields: list[str]) -> list[str]:
    """Drop a first field of seconds and a last field of years, where they change nothing."""
    if len(fields) == 5:
        return fields
    # Amazon's form has a year but no seconds, and is known by where its question mark is.
    if len(fields) == 6 and "?" in (fields[2], fields[4]):
        fields = ["0", *fields]
    if len(fields) not in (6, 7) or fields[0] not in ("0", "00") or fields[6:] not in ([], ["*"]):
        raise ValueError(_FIVE_FIELDS)
    if re.search(r"(^|[,-])\d", fields[5]):
        raise ValueError(f"{_FIVE_FIELDS}. With more, name the weekday, since 1 is Sunday in some systems")
    return fields[1:6]


def _term(term: str, values: range, names: tuple[str, ...]) -> str:
    """Return one item of a field's list with numbers for names, and with no range that wraps around."""

    def number(word: re.Match[str]) -> str:
        return next((str(values[at]) for at, name in enumerate(names) if name.startswith(word[0])), word[0])

    term = re.sub(r"[A-Z]{3,}", number, f"*{term}" if term.startswith("/") else term)
    if span := re.fullmatch(r"(\d+)-(\d+)(?:/([1-9]\d*))?", term):
        first, last, step = (int(each or 1) for each in span.groups())
        highest = 7 if names is _WEEKDAYS else values[-1]  # Both 0 and 7 are Sunday.
        if values.start <= last < first <= highest:
            around = [*range(first, values.stop), *range(values.start, last + 1)]
            return ",".join(map(str, around[::step]))
    return term
