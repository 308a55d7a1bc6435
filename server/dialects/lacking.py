"""Fields of other paths and other servers that would change a reply. A path that lacks one refuses it by name."""

from collections.abc import Collection
from typing import Any

from server.errors import ApiError, unsupported

# Names for one thing. Some clients send several, so the rest pass beside a name that the path knows.
SPELLINGS = (
    ("max_tokens", "max_completion_tokens", "max_output_tokens", "max_new_tokens", "n_predict"),
    ("stop", "stop_sequences", "stopping_strings"),
    ("seed", "random_seed"),
    ("repetition_penalty", "repeat_penalty"),
    ("logprobs", "top_logprobs", "n_probs"),
    ("system", "instructions"),
    ("reasoning_effort", "reasoning", "thinking", "enable_thinking"),
    ("structured_outputs", "guided_choice", "guided_grammar", "guided_json", "guided_regex"),
    ("structured_outputs", "ebnf", "grammar", "json_schema", "regex"),
)
FEATURES = (
    *("add_special_tokens", "chat_template_kwargs", "continue_final_message", "echo", "tool_choice", "tools"),
    # OpenAI's and Anthropic's
    *("audio", "background", "compaction", "container", "context_management", "function_call", "functions"),
    *("mcp_servers", "modalities", "moderation", "output_config", "suffix", "thread", "truncation", "verbosity"),
    "web_search_options",
    # vLLM's and SGLang's
    *("allowed_token_ids", "bad_words", "chat_template", "documents", "include_reasoning", "length_penalty"),
    *("logits_processors", "lora_path", "no_stop_trim", "prompt_embeds", "prompt_logprobs", "return_token_ids"),
    *("return_tokens_as_token_ids", "thinking_token_budget", "truncate_prompt_tokens", "use_beam_search"),
    # llama.cpp's samplers
    *("dry_multiplier", "dynatemp_range", "mirostat", "tfs_z", "top_a", "top_n_sigma", "typical_p", "xtc_probability"),
)
LACKING = dict.fromkeys(FEATURES, ()) | {name: names for names in SPELLINGS for name in names}

EMPTY: tuple[Any, ...] = (False, "", [], {})  # and zero, which equals false
# The values that ask for nothing, where those are not just the empty ones.
HARMLESS: dict[str, tuple[Any, ...]] = {
    "enable_thinking": (),
    "function_call": (*EMPTY, "none", "auto"),
    "include_reasoning": (True,),
    "length_penalty": (0, 1),
    "modalities": ([], ["text"]),
    "n_predict": (-1,),
    "prompt_logprobs": (),
    "random_seed": (),
    "repeat_penalty": (1,),
    "tfs_z": (0, 1),
    "thinking_token_budget": (-1,),
    "tool_choice": (*EMPTY, "none", "auto"),
    "top_n_sigma": (0, -1),
    "truncation": (*EMPTY, "disabled"),
    "typical_p": (0, 1),
    "verbosity": ("", "medium"),
    "web_search_options": (),
}


def refuse_lacking(data: dict[str, Any], known: Collection[str]) -> None:
    for name, spellings in LACKING.items():
        if name in known or data.get(name) is None or data[name] in HARMLESS.get(name, EMPTY):
            continue
        ours = [spelling for spelling in spellings if spelling in known]
        if not ours and (name, data.get("tool_choice")) != ("tools", "none"):
            raise unsupported(name)
        if ours and all(data.get(spelling) is None for spelling in ours):
            raise ApiError(f"`{name}` is not supported here. Use `{ours[0]}`.", name, "unsupported_parameter")
