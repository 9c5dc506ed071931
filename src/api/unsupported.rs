//! Other servers' request fields that would change the result, and that Weir does not have.
//!
//! Clients and proxies send many of them unasked, at values that ask for nothing, and those pass. So
//! does a field that only tunes a refused one, such as `mirostat_tau`.

use serde_json::Value;

use super::{error::ApiError, field::Field};

/// These ask for something unless they are empty or false.
const UNLESS_EMPTY: &[&str] = &[
    // OpenAI
    "moderation",
    // SGLang
    "custom_logit_processor",
    "custom_params",
    "decision_layout",
    "ebnf_full_assistant",
    "lora_id",
    "lora_path",
    "multi_item_delimiter_indices",
    "positional_embed_overrides",
    "return_bytes",
    "return_entropy",
    "return_flat_raw_output_top_logprobs",
    "return_flat_raw_sampling_mask",
    "return_flat_raw_top_logprobs",
    "return_hidden_states",
    "return_indexer_topk",
    "return_input_ids_in_sglext",
    "return_meta_info",
    "return_output_ids_in_sglext",
    "return_prompt_token_ids",
    "return_routed_experts",
    "return_sampling_mask",
    "session_params",
    "stop_regex",
    "structural_tag",
    "token_ids_logprob",
    "token_ids_logprob_rows",
    "token_indices_to_pool",
    "watermark",
    // vLLM
    "bad_words",
    "echo",
    "enable_response_messages",
    "guided_whitespace_pattern",
    "logits_processors",
    "logprob_token_ids",
    "previous_input_messages",
    "prompt_embeds",
    "prompt_logprobs",
    "repetition_detection",
    "return_prompt_text",
    "return_token_ids",
    "return_token_offsets",
    "return_tokens_as_token_ids",
    "use_beam_search",
    "vllm_xargs",
    "watermarking",
    // llama.cpp
    "chat_parser",
    "generation_prompt",
    "grammar_lazy",
    "lora",
    "post_sampling_probs",
    "reasoning_budget_message",
    "response_fields",
    "return_tokens",
];

type IsNeutral = fn(f64) -> bool;

/// These are numbers, which ask for nothing at some values.
const UNLESS_NEUTRAL: &[(&str, IsNeutral)] = &[
    // SGLang
    ("beam_width", |width| width <= 1.0),
    ("bidir_prefix_len", |tokens| tokens == 0.0),
    // vLLM
    ("length_penalty", |penalty| penalty == 1.0),
    // llama.cpp
    ("adaptive_target", |target| target < 0.0),
    ("dry_multiplier", |factor| factor == 0.0),
    ("dynatemp_range", |range| range == 0.0),
    ("min_keep", |tokens| tokens <= 1.0),
    ("mirostat", |version| version == 0.0),
    ("n_indent", |spaces| spaces == 0.0),
    ("n_probs", |tokens| tokens == 0.0),
    ("t_max_predict_ms", |ms| ms <= 0.0),
    ("tfs_z", |z| z >= 1.0),
    ("top_n_sigma", |sigmas| sigmas <= 0.0),
    ("typical_p", |p| p >= 1.0),
    ("xtc_probability", |p| p == 0.0),
    // Chat front ends send these to any server.
    ("no_repeat_ngram_size", |tokens| tokens == 0.0),
    ("top_a", |a| a == 0.0),
];

/// The steps of llama.cpp's `samplers` that Weir has, in their usual order and with their letters.
const SAMPLERS: [(&str, char); 4] =
    [("top_k", 'k'), ("top_p", 'p'), ("min_p", 'm'), ("temperature", 't')];

/// Fails if one of `fields` asks for something, unless the route has it among those it `honours`.
pub fn check(fields: &Field, honours: &[&str]) -> Result<(), ApiError> {
    for name in UNLESS_EMPTY.iter().filter(|name| !honours.contains(name)) {
        fields.refuse(&[name])?;
    }
    for (name, is_neutral) in UNLESS_NEUTRAL {
        if !fields.value[name].as_f64().is_some_and(is_neutral) {
            fields.refuse(&[name])?;
        }
    }
    if !has_usual_order(&fields.value["samplers"]) {
        fields.refuse(&["samplers"])?;
    }
    Ok(())
}

fn has_usual_order(samplers: &Value) -> bool {
    let places = SAMPLERS.map(|(name, letter)| match samplers {
        Value::String(letters) => letters.find(letter),
        _ => samplers.as_array()?.iter().position(|step| step == name),
    });
    places[0].is_some() && places.is_sorted()
}
