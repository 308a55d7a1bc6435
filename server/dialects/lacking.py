"""Fields of other paths and other servers that would change a reply. A path that lacks one refuses it by name."""

from collections.abc import Collection
from typing import Any

from server.errors import unsupported

THINKING = ("reasoning_effort", "reasoning", "thinking", "enable_thinking", "think")
THINKING_OFF = {"reasoning_effort": "none", "reasoning": {"effort": "none"}, "thinking": {"type": "disabled"}}

# Names for one thing. Some clients send several, so the rest pass beside a name that the path knows.
SPELLINGS = (
    ("max_tokens", "max_completion_tokens", "max_output_tokens", "max_new_tokens", "n_predict"),
    ("min_tokens", "min_new_tokens"),
    ("n", "n_cmpl", "num_return_sequences"),
    ("stop", "stop_sequences", "stopping_strings"),
    ("seed", "random_seed", "sampling_seed"),
    ("repetition_penalty", "repeat_penalty"),
    ("logprobs", "top_logprobs", "n_probs"),
    ("system", "instructions"),
    THINKING,
    ("response_format", "output_format", "format", "text"),
    ("structured_outputs", "guided_choice", "guided_grammar", "guided_json", "guided_regex"),
    ("structured_outputs", "ebnf", "grammar", "json_schema", "regex"),
)
FEATURES = (
    *("add_generation_prompt", "add_special_tokens", "best_of", "chat_template_kwargs", "continue_final_message"),
    *("echo", "parallel_tool_calls", "tool_choice", "tools"),
    "extra_body",  # an argument of the Python SDKs, which people copy into a body
    # OpenAI's and Anthropic's
    *("audio", "background", "compaction", "container", "context_management", "function_call", "functions"),
    *("mcp_servers", "modalities", "moderation", "output_config", "suffix", "thread", "truncation", "verbosity"),
    *("conversation", "previous_response_id", "resumption", "web_search_options"),
    # vLLM's and SGLang's
    *("allowed_token_ids", "bad_words", "chat_template", "documents", "include_reasoning", "length_penalty"),
    *("logits_processors", "lora_path", "no_stop_trim", "prompt_embeds", "prompt_logprobs", "return_token_ids"),
    *("return_tokens_as_token_ids", "thinking_token_budget", "truncate_prompt_tokens", "use_beam_search"),
    *("custom_logit_processor", "kv_transfer_params", "logprob_token_ids", "previous_input_messages", "stop_regex"),
    *("repetition_detection", "return_hidden_states", "return_prompt_text", "return_token_offsets", "vllm_xargs"),
    "separate_reasoning",
    # transformers' and llama.cpp's
    *("epsilon_cutoff", "eta_cutoff", "lora", "mirostat_mode", "no_repeat_ngram_size", "num_beams", "penalty_alpha"),
    *("dry_multiplier", "dynatemp_range", "mirostat", "tfs_z", "top_a", "top_n_sigma", "typical_p", "xtc_probability"),
)
LACKING = dict.fromkeys(FEATURES, ()) | {name: names for names in SPELLINGS for name in names}

EMPTY: tuple[Any, ...] = (False, "", [], {})  # and zero, which equals false
# The values that ask for nothing, where those are not just the empty ones.
HARMLESS: dict[str, tuple[Any, ...]] = {
    "add_generation_prompt": (True,),
    "best_of": (0, 1),
    "enable_thinking": (),
    "function_call": (*EMPTY, "none", "auto"),
    "include_reasoning": (True,),
    "length_penalty": (0, 1),
    "modalities": ([], ["text"]),
    "n_cmpl": (1,),
    "n_predict": (-1,),
    "num_beams": (0, 1),
    "num_return_sequences": (1,),
    "parallel_tool_calls": (True,),
    "prompt_logprobs": (),
    "random_seed": (),
    "repeat_penalty": (1,),
    "resumption": ({}, {"type": "disabled"}),
    "sampling_seed": (),
    "separate_reasoning": (True,),
    "tfs_z": (0, 1),
    "think": (),
    "thinking_token_budget": (-1,),
    "tool_choice": (*EMPTY, "none", "auto"),
    "top_n_sigma": (0, -1),
    "truncation": (*EMPTY, "disabled"),
    "typical_p": (0, 1),
    "verbosity": ("", "medium"),
    "web_search_options": (),
}


def with_thinking_off(data: dict[str, Any], known: Collection[str]) -> dict[str, Any]:
    """False, under any name for thinking, becomes the path's own way to say so."""
    if not any(data.get(name) is False for name in THINKING):
        return data
    return data | {name: off for name, off in THINKING_OFF.items() if name in known and _is_blank(data.get(name))}


def _is_blank(value: Any) -> bool:
    """Zero is not: it is a seed, or a limit."""
    return value is False or value in (None, "", [], {})


def refuse_lacking(data: dict[str, Any], known: Collection[str]) -> None:
    for name, spellings in LACKING.items():
        if name in known or data.get(name) is None or data[name] in HARMLESS.get(name, EMPTY):
            continue
        if name == "parallel_tool_calls" and not data.get("tools"):
            continue
        ours = [spelling for spelling in spellings if spelling in known]
        if not ours and (name, data.get("tool_choice")) != ("tools", "none"):
            raise unsupported(name)
        if ours and all(_is_blank(data.get(spelling)) for spelling in ours):
            raise unsupported(name, instead=ours[0])
