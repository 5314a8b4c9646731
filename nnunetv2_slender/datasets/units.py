"""Units of length, however programs spell them."""

import re
import unicodedata

MM_PER = {"nm": 1e-6, "um": 1e-3, "mm": 1.0, "cm": 10.0, "m": 1e3}

_SPELLINGS = {
    "nm": "nm|nanomet(er|re)s?",
    # ImageJ escapes the micro sign.
    "um": r"(u|\N{GREEK SMALL LETTER MU}|\\u00b5)m|microns?|micromet(er|re)s?",
    "mm": "mm|millimet(er|re)s?",
    "cm": "cm|centimet(er|re)s?",
    "m": "m|met(er|re)s?",
}


def length_unit(text: str) -> str | None:
    """One of the keys of `MM_PER`, or None for pixels, inches and all else."""
    text = unicodedata.normalize("NFKC", text).strip().lower()
    return next((unit for unit, pattern in _SPELLINGS.items() if re.fullmatch(pattern, text)), None)
