"""A warning or a caveat as a record, of which a page shows all and the terminal's summary only the headline."""

import re
from typing import NamedTuple, Self


class Note(NamedTuple):
    topic: str  # equal for notes that differ only in their numbers and names
    headline: str
    detail: str = ""

    def __str__(self) -> str:
        return f"{self.headline} {self.detail}".strip()

    @classmethod
    def from_stored(cls, text: str) -> Self:
        """From prose in `result.json`. The headline is its first sentence, and any that calls the rates optimistic."""
        first, *others = split_sentences(text)
        headline = [first, *(sentence for sentence in others if "optimistic" in sentence)]
        detail = [sentence for sentence in others if sentence not in headline]
        return cls(re.sub(r"\d[\d,.]*|(?<= )'.*?'", "", text), " ".join(headline), " ".join(detail))


def split_sentences(text: str) -> list[str]:
    return re.split(r"(?<=\.) (?=[A-Z`]|\w+\.\w)", text)
