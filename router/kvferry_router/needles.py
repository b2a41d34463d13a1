"""Prompts with known answers: codes hidden in filler. The gate and the canaries share them."""

import random
import re
import secrets
from collections.abc import Sequence
from dataclasses import dataclass

_PLACES = [
    *("harbour", "lighthouse", "market", "library", "garden", "bridge", "castle", "station"),
    *("bakery", "museum", "theatre", "orchard", "chapel", "stable", "tower", "cellar"),
]
MAX_NEEDLES = len(_PLACES)
_PARTS = [
    words.split(",")
    for words in (
        "A sailor,The cook,An old man,The captain,A child,Her brother,The pilot,A farmer",
        "watched,painted,carried,mended,counted,forgot,cleaned,sold",
        "the boats,a rope,some apples,the nets,a wooden box,the lamps,two chairs,a blue coat",
        "at dawn,in the rain,before supper,all morning,after the storm,at noon,last winter,again",
    )
]


@dataclass(frozen=True)
class Needle:
    place: str
    code: int
    depth: float  # 0 is the start of the text, and 1 its end.

    @property
    def cue(self) -> str:
        return f"The secret code of the {self.place} is"

    def is_in(self, answer: str) -> bool:
        """A model may write 123456 as 123,456."""
        pattern = rf"(?<!\d){self.code // 1000}[, ]?{self.code % 1000:03}(?!\d)"
        return re.search(pattern, answer) is not None


def hide(depths: Sequence[float], rng: random.Random) -> list[Needle]:
    places = rng.sample(_PLACES, len(depths))
    codes = rng.sample(range(100_000, 1_000_000), len(depths))
    return list(map(Needle, places, codes, depths))


def spread(num_needles: int, rng: random.Random) -> list[float]:
    """One depth in each of as many equal parts of the text."""
    return [(part + rng.random()) / num_needles for part in range(num_needles)]


def haystack(num_chars: int, needles: Sequence[Needle], rng: random.Random) -> str:
    """Its first word is never the same twice, so no prefix cache holds any of it."""
    opening = f"Logbook {secrets.token_hex(4)}."
    hidden = [f"{needle.cue} {needle.code}." for needle in needles]
    room = num_chars - len(" ".join([opening, *hidden]))
    sentences = []
    while (room := room - len(sentence := _filler(rng)) - 1) >= 0:
        sentences.append(sentence)
    num_fillers = len(sentences)
    for needle, sentence in sorted(zip(needles, hidden, strict=True), key=lambda n: -n[0].depth):
        sentences.insert(round(needle.depth * num_fillers), sentence)
    return " ".join([opening, *sentences])


def question(needles: Sequence[Needle]) -> str:
    """For a chat model. A completion needs only the needle's `cue` after the haystack."""
    places = ", ".join(f"the {place}" for place in sorted(needle.place for needle in needles))
    return f"Give the secret code of each of these places, as the logbook has it: {places}."


def _filler(rng: random.Random) -> str:
    return " ".join(map(rng.choice, _PARTS)) + "."
