"""The one conversation that chat, responses and messages all translate to."""

from typing import Any, Literal, get_args

from msgspec import Struct, json
from pydantic_core import from_json

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
EFFORTS: tuple[str, ...] = get_args(Effort)


class Function(Struct, frozen=True):
    name: str
    description: str
    parameters: dict[str, Any]
    strict: bool = False


class PastCall(Struct, frozen=True):
    id: str
    name: str
    arguments: dict[str, Any]


class Turn(Struct):
    role: str  # system, developer, user, assistant or tool
    text: str = ""
    reasoning: str = ""
    calls: list[PastCall] = []
    call_id: str = ""  # the call that a tool's turn answers
    name: str | None = None


class Toolbox(Struct, frozen=True):
    described: list[Function] = []
    callable: dict[str, Function] = {}  # all of them, unless the request narrows the choice
    required: bool = False
    parallel: bool = True


class Conversation(Struct, frozen=True):
    turns: list[Turn]
    param: str = "messages"  # the field to blame for it
    tools: Toolbox = Toolbox()
    effort: str | None = None
    variables: dict[str, Any] = {}  # for the template
    add_generation_prompt: bool = True
    continue_final: bool = False
    past_thinking: bool | None = None  # whether to show that of earlier exchanges; with None the template decides
    thinking_budget: int | None = None  # in tokens

    @property
    def characters(self) -> int:
        calls = [call for turn in self.turns for call in turn.calls]
        written = sum(len(turn.text) + len(turn.reasoning) + len(turn.name or "") for turn in self.turns)
        return written + len(json.encode([calls, self.tools.described, self.variables]).decode())


def arguments_object(text: str) -> dict[str, Any]:
    """Clients send a model's broken call back on every later turn, so it is kept in sight and is no error."""
    try:
        value = from_json(text.strip() or "{}", allow_inf_nan=False)
    except ValueError:
        value = None
    return value if isinstance(value, dict) else {"invalid_json": text}


def join_turns(turns: list[Turn]) -> list[Turn]:
    """Makes one turn of neighbours that have the same speaker. Each function result stays a turn of its own."""
    runs: list[list[Turn]] = []
    for turn in turns:
        if runs and runs[-1][0].role == turn.role != "tool":
            runs[-1].append(turn)
        else:
            runs.append([turn])
    return [run[0] if len(run) == 1 else _as_one(run) for run in runs]


def _as_one(run: list[Turn]) -> Turn:
    return Turn(
        run[0].role,
        "\n\n".join(turn.text for turn in run if turn.text),
        "\n\n".join(turn.reasoning for turn in run if turn.reasoning),
        [call for turn in run for call in turn.calls],
    )
