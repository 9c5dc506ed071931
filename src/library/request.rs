//! What a program asks for. Each part becomes the JSON that the HTTP API reads, so both check and
//! render a request with the same code.

use serde_json::{Value, json};

/// One message of a conversation.
#[derive(Clone, Debug, PartialEq)]
pub struct Message(Value);

impl Message {
    /// Instructions for the whole conversation.
    pub fn system(text: &str) -> Self {
        Self(json!({"role": "system", "content": text}))
    }

    /// What the user has said.
    pub fn user(text: &str) -> Self {
        Self(json!({"role": "user", "content": text}))
    }

    /// An earlier answer of the model's.
    pub fn assistant(text: &str) -> Self {
        Self(json!({"role": "assistant", "content": text}))
    }

    /// An earlier turn in which the model called tools. Either text may be empty.
    pub fn tool_calls(reasoning: &str, text: &str, calls: &[ToolCall]) -> Self {
        let call = |ToolCall { id, name, arguments }: &ToolCall| json!({"id": id, "function": {"name": name, "arguments": arguments}});
        let calls: Value = calls.iter().map(call).collect();
        Self(json!({
            "role": "assistant",
            "reasoning_content": reasoning,
            "content": text,
            "tool_calls": calls,
        }))
    }

    /// The result of the call whose [`ToolCall::id`] is `call_id`.
    pub fn tool_result(call_id: &str, text: &str) -> Self {
        Self(json!({"role": "tool", "tool_call_id": call_id, "content": text}))
    }

    pub(super) fn body(&self) -> Value {
        self.0.clone()
    }
}

/// A function that the model may call.
#[derive(Clone, Debug, PartialEq)]
pub struct Tool(Value);

impl Tool {
    /// `parameters` is the JSON Schema of its arguments.
    pub fn new(name: &str, description: &str, parameters: Value) -> Self {
        let function = json!({"name": name, "description": description, "parameters": parameters});
        Self(json!({"type": "function", "function": function}))
    }

    /// Makes every call valid under the schema. One that cannot be enforced fails the request.
    #[must_use]
    pub fn strict(mut self) -> Self {
        self.0["function"]["strict"] = true.into();
        self
    }
}

/// A call that the model has made.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ToolCall {
    /// Pairs it with its result.
    pub id: String,
    /// The name of the [`Tool`].
    pub name: String,
    /// A JSON object.
    pub arguments: String,
}

/// How to generate one reply. What is `None` is left to the config, and then to the checkpoint.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Options {
    /// The most tokens to generate. By default it is the rest of the context for a chat, and 16
    /// for a completion.
    pub max_tokens: Option<u32>,
    /// 0 is greedy.
    pub temperature: Option<f32>,
    /// Samples from the likeliest tokens whose probabilities add up to this.
    pub top_p: Option<f32>,
    /// Makes the samples repeat.
    pub seed: Option<u64>,
    /// Strings that end the reply, and are left out of it.
    pub stop: Vec<String>,
    /// Whether the model reasons before it answers.
    pub thinking: Option<bool>,
    /// The functions that the model may call.
    pub tools: Vec<Tool>,
    /// Makes the model call one of them.
    pub require_tool_call: bool,
}

impl Options {
    pub(super) fn body(&self) -> Value {
        // JSON would turn a number that is not finite into null, which asks for the default.
        let number = |n: f32| if n.is_finite() { json!(n) } else { json!(n.to_string()) };
        let tools: Vec<_> = self.tools.iter().map(|tool| &tool.0).collect();
        json!({
            "max_tokens": self.max_tokens,
            "temperature": self.temperature.map(number),
            "top_p": self.top_p.map(number),
            "seed": self.seed,
            "stop": self.stop,
            "thinking": self.thinking,
            "tools": tools,
            "tool_choice": self.require_tool_call.then_some("required"),
        })
    }
}
