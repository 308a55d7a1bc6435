"""OpenAI's `tools` and `tool_choice`. Chat nests a function's fields under `function`; responses does not."""

from typing import Any, Literal

from pydantic import Field, field_validator

from server import limits
from server.body import Fields
from server.conversation.turns import Function, Toolbox
from server.dialects.conversations import FunctionFields, require_function, toolbox
from server.errors import unsupported


class Tool(FunctionFields):
    type: str = "function"
    function: FunctionFields | None = None

    def as_function(self, param: str) -> Function:
        require_function(self.type, "function", param)
        return self.function.as_function(f"{param}.function") if self.function else super().as_function(param)

    @property
    def own_name(self) -> str:
        return (self.function or self).name


class AllowedTools(Fields):
    mode: Literal["auto", "required"] = "auto"
    tools: list[Tool] = Field([], max_length=limits.FUNCTIONS, fail_fast=True)


class ToolChoice(Tool, AllowedTools):
    allowed_tools: AllowedTools | None = None


class ToolFields(Fields):
    tools: list[Tool] = Field([], max_length=limits.FUNCTIONS, fail_fast=True)
    tool_choice: ToolChoice = ToolChoice.model_validate({"type": "auto"})
    parallel_tool_calls: bool = True

    @field_validator("tool_choice", mode="before")
    @classmethod
    def _word_or_object(cls, choice: Any) -> Any:
        return {"type": choice} if isinstance(choice, str) else choice

    def toolbox(self) -> Toolbox:
        functions = [tool.as_function(f"tools[{index}]") for index, tool in enumerate(self.tools)]
        choice, parallel = self.tool_choice, self.parallel_tool_calls
        match choice.type:
            case "none" | "auto" | "required":
                return toolbox(functions, choice.type, None, parallel)
            case "function":
                return toolbox(functions, "required", [choice.own_name], parallel=False)
            case "allowed_tools":
                allowed = choice.allowed_tools or choice
                return toolbox(functions, allowed.mode, [tool.own_name for tool in allowed.tools], parallel)
        raise unsupported("tool_choice", f"The `tool_choice` `{choice.type[:100]}`")
