"""Makes an LLM's prompts anew for each probe, so that no cache has seen their beginnings."""

import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import cycle, islice

import numpy as np

from autotune.load.mix import Mix, Traffic
from autotune.load.schedule import Pattern
from autotune.load.transport import Payloads
from autotune.load.wording import LEAD, WORDS, Wording, learn_wording
from autotune.study.arrays import Array
from autotune.study.lengths import Lengths

NONCE_WORDS = 4
FEWEST_RANDOM_WORDS = 2  # in a generated prompt, however short it should be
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
    wording: Wording | None = field(default=None, init=False)  # once a server has counted

    def fit(self, counted: Callable[[bytes], int | None]) -> None:
        # Only the first server counts, so that all are sent like prompts.
        if self.wording is None:
            self.wording = learn_wording(lambda text: counted(self.encode(text, 1)), self.texts)

    @property
    def shortest(self) -> float:
        """Return the tokens of the shortest prompt that can be generated."""
        wording = self.wording or Wording()
        return wording.fixed_tokens + FEWEST_RANDOM_WORDS * wording.word_tokens

    def sample(self, pattern: Pattern) -> tuple[Array, Array]:
        """Return the tokens in the prompts and in the answers of a typical stretch of requests."""
        rows = np.arange(max(DRAWS, pattern.cycle))
        prompts, outputs = self._lengths(rows, np.random.default_rng(0))
        if not self.texts:
            return np.maximum(prompts, round(self.shortest)), outputs
        wording, sizes = self.wording or Wording(), np.resize(list(map(len, self.texts)), len(rows))
        tokens = wording.fixed_tokens + NONCE_WORDS + sizes * wording.character_tokens
        return tokens.round().astype(int), outputs

    def traffic(self, pattern: Pattern, rate: float, requests: int, seed: int) -> Traffic:
        rows = pattern.first_row(seed) + np.arange(requests)
        return Traffic(pattern.schedule(rate, requests, seed), self._requests(rows, seed))

    def own(self, requests: int) -> Payloads:
        self._sent += requests
        return self._requests(np.arange(self._sent - requests, self._sent), self._sent)

    def longest(self) -> bytes:
        """Return a request about as long as the longest that a run would send."""
        prompts, outputs = self._drawn()
        at = int(np.argmax(outputs if self.texts else prompts + outputs))
        row = max(range(len(self.texts)), key=lambda row: len(self.texts[row]), default=0)
        return self.encode(self._prompt(row, int(prompts[at])), int(outputs[at]))

    def fewest_in_usual(self) -> int:
        """Return how many tokens an average request has at the least, with its answer."""
        prompts, outputs = self._drawn()
        words = [len(text.split()) for text in self.texts]
        return int(np.mean(words or prompts) + outputs.mean())

    def fewest_in_longest(self) -> int:
        """Return how many tokens the longest request has at the least, with its answer."""
        prompts, outputs = self._drawn()
        words = max((len(text.split()) for text in self.texts), default=0)
        return int(words + outputs.min() if self.texts else (prompts + outputs).max())

    def notes(self) -> Iterator[str]:
        """Yield each way in which generated prompts lack the lengths that were asked for."""
        if self.texts or self.wording is None:
            return
        if not self.wording.is_counted:
            yield "the server does not count a prompt's tokens, so each word is taken for one"
        elif (asked := self._drawn()[0].min()) < self.shortest:
            words = (
                f"no prompt has under {self.shortest:.0f} tokens, with the server's chat template"
            )
            yield f"{words}, though workload.prompt_tokens asks for {asked}: raise that"
        elif self.wording.word_tokens != 1:
            yield "prompts have their lengths only on average, since few words are one token"

    def _drawn(self) -> list[Array]:
        lengths = (self.prompt_tokens, self.output_tokens)
        count = max((len(each) for each in lengths if isinstance(each, np.ndarray)), default=DRAWS)
        return self._lengths(np.arange(count), np.random.default_rng(0))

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
            wording = self.wording or Wording()
            count = max(FEWEST_RANDOM_WORDS, wording.words_for(tokens))
            common = min(wording.words_for(self.shared * tokens), count - 1)
            own = self._words.choices(wording.words, k=count - common)
            return " ".join([LEAD, *islice(cycle(wording.words), common), *own])
        text, nonce = self.texts[row % len(self.texts)], self._words.choices(WORDS, k=NONCE_WORDS)
        share = round(self.shared * len(text))
        cut = text.rfind(" ", max(0, share - LONGEST_WORD), share) + 1 or share
        return f"{text[:cut]}{' '.join(nonce)}\n{text[cut:]}"
