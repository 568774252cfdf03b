"""The text that the demo's model learns."""

import re
from pydoc_data.topics import topics

import torch
from torch import Tensor

BATCH = 8
CONTEXT = 64
PROMPT = b"The "


def load_texts() -> tuple[Tensor, Tensor]:
    """Python's help topics, nine tenths for training and the rest held out."""
    # Long rules of dashes are so easy to predict that one table would sway a loss.
    texts = (re.sub(r"[-=*~+]{4,}", "", text) for text in topics.values())
    # Topics quote one another whole, which would leak training text into the held-out part.
    paragraphs = dict.fromkeys(
        " ".join(paragraph.split()) for text in texts for paragraph in text.split("\n\n")
    )
    training, held_out = bytearray(), bytearray()
    for index, paragraph in enumerate(paragraphs):
        (training if index % 10 else held_out).extend(f"{paragraph} ".encode("ascii", "ignore"))
    return torch.tensor(list(training)), torch.tensor(list(held_out))


def windows(text: Tensor, count: int) -> Tensor:
    """Random pieces of the text, one byte longer than the context."""
    every_window = text.unfold(0, CONTEXT + 1, 1)
    return every_window[torch.randint(len(every_window), (count,))]
