"""Learns how a server counts tokens, so that a generated prompt can have a stated number."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

# These are common enough that most tokenizers have each, after a space, as one token.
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
LEAD = "Say"  # begins each prompt, since a first word has no space before it and may count more
FEWEST_WORDS = 20  # with fewer to choose from, prompts would begin alike
SAMPLED_CHARACTERS = 400


@dataclass(frozen=True)
class Wording:
    """The words that prompts are made of, and what a server counts for them."""

    words: Sequence[str] = tuple(WORDS)
    word_tokens: float = 1  # 1, unless too few words are a token each
    fixed_tokens: int = 1  # of the lead and the chat template
    character_tokens: float = 0.25  # in the user's own prompts
    is_counted: bool = False

    def words_for(self, tokens: float) -> int:
        """Return how many words bring a prompt nearest to so many tokens."""
        return max(0, round((tokens - self.fixed_tokens) / self.word_tokens))


def learn_wording(counted: Callable[[str], int | None], texts: Sequence[str]) -> Wording:
    """Have a server count a few prompts. `texts` are the user's own, if there are any."""
    if not (fixed := counted(LEAD)):
        return Wording()

    def tokens(words: Sequence[str]) -> int:
        return (counted(" ".join([LEAD, *words])) or fixed) - fixed

    if texts:
        sample = " ".join(texts[:SAMPLED_CHARACTERS])[:SAMPLED_CHARACTERS]
        return Wording(WORDS, 1, fixed, tokens([sample]) / max(1, len(sample)), True)

    def single(words: Sequence[str], count: int) -> list[str]:
        """List those of the words that are one token. Together they are `count` tokens."""
        if count <= len(words) or count >= 2 * len(words):
            return list(words) if count == len(words) else []
        half = tokens(first := words[: len(words) // 2])
        return single(first, half) + single(words[len(first) :], count - half)

    # In parts, so that no request is too long for a small context.
    parts = [
        WORDS[start : start + 2 * FEWEST_WORDS] for start in range(0, len(WORDS), 2 * FEWEST_WORDS)
    ]
    counts = list(map(tokens, parts))
    found = [
        word for part, count in zip(parts, counts, strict=True) for word in single(part, count)
    ]
    if len(found) >= FEWEST_WORDS:
        return Wording(found, 1, fixed, is_counted=True)
    return (
        Wording(WORDS, sum(counts) / len(WORDS), fixed, is_counted=True)
        if all(counts)
        else Wording()
    )
