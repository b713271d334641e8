"""An LLM's requests. Each is made for its probe, so that no cache has seen its beginning."""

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

# Common enough that a tokenizer has each, after a space, as one token.
WORDS = re.findall(
    r"\w+",
    """time year way day man world life hand part child eye place work week case point group
    number fact water room home night area money story month book word side kind head house
    power hour game line end law car city name team idea body back face level office door
    health art war history party result change reason girl air force food music paper market
    sense plan interest death class field role rate heart show light voice mind price report
    son view town road arm value model season tax star table court cost figure street image
    phone data cover land wall test film north love step tree source bed window floor plant
    fire bank west sport board rest goal blood sound page red good new first last long great
    little old big high small large next early young few bad""",
)
NONCE_WORDS = 4


@dataclass
class Prompts(Mix):
    encode: Callable[[str, int], bytes]  # from a prompt and its answer's length
    texts: Sequence[str]  # of a file, where there is one
    prompt_tokens: Lengths | Array  # an array has a length for each arrival of a trace
    output_tokens: Lengths | Array
    shared: float = 0  # of each prompt, the leading share that a cache may have seen
    # Not seeded: the same seed comes again, and an attached server outlives a run.
    _words: random.Random = field(default_factory=random.Random, init=False)
    _sent: int = field(default=0, init=False)

    def traffic(self, pattern: Pattern, rate: float, requests: int, seed: int) -> Traffic:
        rows = pattern.first_row(seed) + np.arange(requests)
        return Traffic(pattern.schedule(rate, requests, seed), self._made(rows, seed))

    def own(self, requests: int) -> Payloads:
        self._sent += requests
        return self._made(np.arange(self._sent - requests, self._sent), self._sent)

    def _made(self, rows: Array, seed: int) -> list[bytes]:
        chance = np.random.default_rng([seed, 2])
        prompts, outputs = (
            each.draw(chance, len(rows)) if isinstance(each, Lengths) else each[rows % len(each)]
            for each in (self.prompt_tokens, self.output_tokens)
        )
        first = int(chance.integers(max(1, len(self.texts))))
        made = (self._prompt(first + row, tokens) for row, tokens in enumerate(prompts.tolist()))
        return list(map(self.encode, made, outputs.tolist()))

    def _prompt(self, row: int, tokens: int) -> str:
        if not self.texts:
            common = round(self.shared * tokens)
            words = (WORDS * (common // len(WORDS) + 1))[:common]
            return " ".join(words + self._words.choices(WORDS, k=max(1, tokens - common)))
        text, nonce = self.texts[row % len(self.texts)], self._words.choices(WORDS, k=NONCE_WORDS)
        cut = text.rfind(" ", 0, round(self.shared * len(text))) + 1
        return f"{text[:cut]}{' '.join(nonce)}\n{text[cut:]}"
