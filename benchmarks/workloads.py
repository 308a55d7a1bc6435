"""The loads put on a server, as seeded conversations of natural text."""

import itertools
import random
import re
from dataclasses import dataclass, field
from pydoc_data.topics import topics
from typing import Any, Literal

CHARACTERS_PER_TOKEN = 4.75  # of this prose, under SmolLM2's tokenizer
FRAME_TOKENS = 48  # the chat template, an extract's heading and the task after it

QUESTIONS = (
    "Why is the sky blue by day and red at sunset?",
    "How do I make a good vegetable soup from leftovers?",
    "Write a short story about a lighthouse keeper who finds a letter.",
    "What should I think about before adopting a dog?",
    "Explain the difference between a process and a thread.",
    "Draft a polite email asking my landlord to repair the heating.",
)
TASKS = (
    "Explain this to a beginner.",
    "What are the main points here?",
    "Give an example that shows this.",
    "Which mistakes could a reader make here?",
    "Write three quiz questions about this.",
)
AGENT_FOLLOW_UPS = ("Go into more detail, with an example.", "Now list what I should check in my own code.")
CATALOGUE_FIELDS = {
    "title": {"type": "string"},
    "topic": {"type": "string", "enum": ["syntax", "types", "functions", "classes", "errors", "other"]},
    "difficulty": {"type": "integer", "minimum": 1, "maximum": 5},
    "for_beginners": {"type": "boolean"},
}
CATALOGUE_SCHEMA = {
    "type": "object",
    "properties": CATALOGUE_FIELDS,
    "required": list(CATALOGUE_FIELDS),
    "additionalProperties": False,
}

# The whole sentences of Python's language reference, without its code, grammar and tables.
SENTENCES = list(
    dict.fromkeys(
        sentence.replace("*", "")
        for topic in topics.values()
        for paragraph in topic.split("\n\n")
        for sentence in re.split(r"(?<=\.) (?=[A-Z])", " ".join(paragraph.split()))
        if re.fullmatch(r'[A-Z][\w ,;:()"\u2019\u201c\u201d*.\-]{30,}\.', sentence)
    )
)


@dataclass(frozen=True)
class Chat:
    """One user's turns. Each is sent when the reply to the last has ended, with the history so far."""

    turns: tuple[str, ...]
    max_tokens: int
    system: str | None = None


@dataclass(frozen=True)
class Workload:
    chats: list[Chat]
    concurrency: int = 1
    options: dict[str, Any] = field(default_factory=dict)
    counts: Literal["output tokens", "input tokens", "requests"] = "output tokens"


WARM_UP = Workload([Chat(("Say hello.",), 8)])


def extract(rng: random.Random, tokens: int) -> str:
    """Running prose of about that length. Its random heading keeps it out of every other prompt's prefix."""
    start, text = rng.randrange(len(SENTENCES)), ""
    for sentence in itertools.cycle(SENTENCES[start:] + SENTENCES[:start]):
        if text and len(text) + len(sentence) / 2 > tokens * CHARACTERS_PER_TOKEN:
            break
        text += " " + sentence
    return f"Extract {rng.randrange(10**6):06}:{text}"


def prompt(rng: random.Random, tokens: int, task: str) -> tuple[str]:
    return (f"{extract(rng, tokens - FRAME_TOKENS)}\n\n{task}",)


def mixed_chats(rng: random.Random) -> list[Chat]:
    """Lengths are evenly spaced and then shuffled, so every seed asks for the same amount of work."""
    inputs, outputs = rng.sample(range(95, 287, 3), 64), rng.sample(range(62, 190, 2), 64)
    return [Chat(prompt(rng, size, rng.choice(TASKS)), out) for size, out in zip(inputs, outputs, strict=True)]


def build_workloads(seed: int) -> dict[str, Workload]:
    rng = random.Random(seed)
    manual = f"{extract(rng, 1480)}\n\nHelp the user, drawing on the manual above."
    catalogue = f"Catalogue this as JSON: {', '.join(CATALOGUE_FIELDS)}."
    edit = 'Repeat the text above word for word, but write "Passage" in place of "Extract".'
    return {
        "single": Workload([Chat((question,), 160) for question in QUESTIONS]),
        "batch": Workload(mixed_chats(rng), 32, {"ignore_eos": True}),
        "sampled": Workload(mixed_chats(rng), 32, {"ignore_eos": True, "temperature": 0.8, "top_p": 0.95, "top_k": 40}),
        "prefill": Workload(
            [Chat(prompt(rng, 2700, "Summarise this in a paragraph."), 8) for _ in range(4)], 2, counts="input tokens"
        ),
        "agent": Workload(
            [Chat((*prompt(rng, 80, rng.choice(TASKS)), *AGENT_FOLLOW_UPS), 48, manual) for _ in range(8)],
            8,
            {"ignore_eos": True},
        ),
        "schema": Workload(
            [Chat(prompt(rng, 130, catalogue), 128) for _ in range(32)],
            16,
            {"response_format": {"type": "json_schema", "json_schema": {"name": "entry", "schema": CATALOGUE_SCHEMA}}},
            "requests",
        ),
        "edit": Workload([Chat(prompt(rng, 230, edit), 200) for _ in range(4)]),
    }
