"""Trains a small transformer to classify the intents of BANKING77's queries.

BANKING77 is by Casanueva, Temčinas, Gerz, Henderson and Vulić (2020), under CC BY 4.0. The
vocabulary and the weights come from its training split alone.
"""

import math
import re
from collections import Counter
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from scripts.benchmarks.gpu_input import Split

PADDING, UNKNOWN, START = 0, 1, 2
TOKENS, WIDTH, HEADS, LAYERS = 32, 128, 4, 2
# Cutting words short stands in for a stemmer: "transfers" and "transferred" become one token.
LETTERS_KEPT = 6
EPOCHS, BATCH_SIZE, LEARNING_RATE = 5, 64, 2e-3
HIDDEN_WORD_SHARE = 0.1


def words(text: str) -> list[str]:
    """Split a text into lower-case words, each cut to its first letters."""
    return [word[:LETTERS_KEPT] for word in re.findall(r"\w+", text.lower())]


def build_vocabulary(texts: list[str]) -> dict[str, int]:
    """Number the words that occur at least twice."""
    counts = Counter(word for text in texts for word in words(text))
    kept = sorted(word for word, count in counts.items() if count > 1)
    return {word: number for number, word in enumerate(kept, START + 1)}


def encode(texts: list[str], vocabulary: dict[str, int]) -> Tensor:
    """Return a row of TOKENS ids for each text. START keeps a row from being all padding."""
    rows = ([START, *(vocabulary.get(word, UNKNOWN) for word in words(text))] for text in texts)
    return torch.tensor([(row + [PADDING] * TOKENS)[:TOKENS] for row in rows])


class Layer(nn.Module):
    """One encoder layer, with normalisation before its attention and its feed-forward part.

    It is written out because PyTorch's own layer chooses other kernels by device and precision.
    """

    def __init__(self) -> None:
        super().__init__()
        self.heads, self.scale = HEADS, (WIDTH / HEADS) ** -0.5
        self.project = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.merge = nn.Linear(WIDTH, WIDTH)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, states: Tensor, is_padding: Tensor) -> Tensor:
        projected = self.project(states).unflatten(2, [3, self.heads, -1])
        query, key, value = projected.permute(2, 0, 3, 1, 4).unbind(0)
        scores = query @ key.transpose(2, 3) * self.scale
        weights = scores.masked_fill(is_padding[:, None, None], -1e4).softmax(3)  # fits in fp16
        states = states + self.merge((weights @ value).transpose(1, 2).flatten(2))
        return states + self.feed_forward(states)


class Classifier(nn.Module):
    """Scores each intent. It makes no tensor of its own, so it names no device and no precision."""

    def __init__(self, vocabulary_size: int, intents: int) -> None:
        super().__init__()
        self.padding = PADDING
        self.embedding = nn.Embedding(vocabulary_size, WIDTH)
        nn.init.normal_(self.embedding.weight, std=0.05)
        self.positions = nn.Parameter(torch.randn(TOKENS, WIDTH) * 0.01)
        self.layers = nn.ModuleList(Layer() for _ in range(LAYERS))
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, intents))

    def forward(self, input_ids: Tensor) -> Tensor:
        is_padding = input_ids == self.padding
        states = self.embedding(input_ids) + self.positions[: input_ids.size(1)]
        for layer in self.layers:
            states = layer(states, is_padding)
        # The head normalises, so the sum over the tokens serves as their mean.
        return self.head(states.masked_fill(is_padding[:, :, None], 0.0).sum(1))


def _batches(ids: Tensor, labels: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield one epoch's batches. Texts of like length go together, so little of them is padding."""
    lengths = (ids != PADDING).sum(1)
    groups = (lengths + 4 * torch.rand(len(ids))).argsort().split(BATCH_SIZE)
    for number in torch.randperm(len(groups)).tolist():
        rows = groups[number]
        batch = ids[rows, : int(lengths[rows].max())]
        hidden = (torch.rand(batch.shape) < HIDDEN_WORD_SHARE) & (batch > START)
        yield batch.masked_fill(hidden, UNKNOWN), labels[rows]


def _fit(model: Classifier, ids: Tensor, labels: Tensor, device: str) -> None:
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE, weight_decay=0.05)
    steps = EPOCHS * math.ceil(len(ids) / BATCH_SIZE)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min(10 * (step + 1) / steps, 1 - step / steps)
    )
    for _ in range(EPOCHS):
        for batch, wanted in _batches(ids, labels):
            scores = model(batch.to(device))
            nn.functional.cross_entropy(scores, wanted.to(device), label_smoothing=0.1).backward()
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()


def build(train: Split, test: Split, device: str) -> tuple[Classifier, Tensor, Tensor]:
    """Train the model on the device, and return it with the test split's token ids and labels."""
    torch.manual_seed(0)
    vocabulary = build_vocabulary(train.texts)
    numbers = {intent: number for number, intent in enumerate(sorted(set(train.intents)))}

    def tensors(split: Split) -> tuple[Tensor, Tensor]:
        return encode(split.texts, vocabulary), torch.tensor([numbers[i] for i in split.intents])

    model = Classifier(START + 1 + len(vocabulary), len(numbers)).to(device)
    _fit(model, *tensors(train), device)
    return model.eval(), *tensors(test)
