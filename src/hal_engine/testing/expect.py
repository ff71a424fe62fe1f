"""The assertion of the conformance suites, which works without a test runner and under `python -O`."""

import reprlib


def expect(actual: object, expected: object, guarantee: str) -> None:
    if actual != expected:
        show = reprlib.Repr()
        show.maxother = show.maxstring = 400
        raise AssertionError(f"{guarantee}: expected {show.repr(expected)}, got {show.repr(actual)}")
