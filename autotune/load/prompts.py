"""Makes an LLM's prompts anew for each probe, so that no cache has seen their beginnings."""

import random
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from autotune.load.mix import Mix, Traffic
from autotune.load.schedule import Pattern
from autotune.load.transport import Payloads
from autotune.study.arrays import Array
from autotune.study.lengths import Lengths

# These are common enough that a tokenizer has each, after a space, as one token.
WORDS = re.findall(
    r"\w+",
    """time year way day man world life hand part child eye place work week case point group
    number fact water room home night area money story month book word side kind head house
    power hour game line end law car city name team idea body back face level office door
    health art war history party result change reason girl air force food music paper market
    sense plan interest death class field role rate heart show light voice mind price report
    son view town road arm value model season tax star table court cost figure street image
    phone data cover land wall test film north love step tree source bed window floor plant
    fire bank west sport snapshot rest goal blood sound page red good new first last long great
    little old big high small large next early young few bad""",
)
NONCE_WORDS = 4
LONGEST_WORD = 20
DRAWS = 1000


@dataclass
class Prompts(Mix):
    encode: Callable[[str, int], bytes]  # takes a prompt and its answer's length
    texts: Sequence[str]  # the user's prompts; without any, prompts are made of random words
    prompt_tokens: Lengths | Array  # an array has a length for each arrival of a trace
    output_tokens: Lengths | Array
    shared: float = 0  # the leading share of each prompt that a cache may have seen
    # Not seeded: the same seed comes again, and an attached server outlives a run.
    _words: random.Random = field(default_factory=random.Random, init=False)
    _sent: int = field(default=0, init=False)

    def traffic(self, pattern: Pattern, rate: float, requests: int, seed: int) -> Traffic:
        rows = pattern.first_row(seed) + np.arange(requests)
        return Traffic(pattern.schedule(rate, requests, seed), self._requests(rows, seed))

    def own(self, requests: int) -> Payloads:
        self._sent += requests
        return self._requests(np.arange(self._sent - requests, self._sent), self._sent)

    def longest(self) -> bytes:
        """Return a request about as long as the longest that a run would send."""
        lengths = (self.prompt_tokens, self.output_tokens)
        count = max((len(each) for each in lengths if isinstance(each, np.ndarray)), default=DRAWS)
        prompts, outputs = self._lengths(np.arange(count), np.random.default_rng(0))
        at = int(np.argmax(outputs if self.texts else prompts + outputs))
        row = max(range(len(self.texts)), key=lambda row: len(self.texts[row]), default=0)
        return self.encode(self._prompt(row, int(prompts[at])), int(outputs[at]))

    def _lengths(self, rows: Array, chance: np.random.Generator) -> list[Array]:
        return [
            each.draw(chance, len(rows)) if isinstance(each, Lengths) else each[rows % len(each)]
            for each in (self.prompt_tokens, self.output_tokens)
        ]

    def _requests(self, rows: Array, seed: int) -> list[bytes]:
        chance = np.random.default_rng([seed, 2])
        prompts, outputs = self._lengths(rows, chance)
        first = int(chance.integers(max(1, len(self.texts))))
        made = (self._prompt(first + row, tokens) for row, tokens in enumerate(prompts.tolist()))
        return list(map(self.encode, made, outputs.tolist()))

    def _prompt(self, row: int, tokens: int) -> str:
        if not self.texts:
            common = round(self.shared * tokens)
            words = (WORDS * (common // len(WORDS) + 1))[:common]
            return " ".join(words + self._words.choices(WORDS, k=max(1, tokens - common)))
        text, nonce = self.texts[row % len(self.texts)], self._words.choices(WORDS, k=NONCE_WORDS)
        share = round(self.shared * len(text))
        cut = text.rfind(" ", max(0, share - LONGEST_WORD), share) + 1 or share
        return f"{text[:cut]}{' '.join(nonce)}\n{text[cut:]}"
