//! What a chat template can show its model, which is learnt from its source and by rendering samples.

use serde_json::{Value, json};

use super::template::{Error, Fault, Text};
use crate::text::{
    CLOSE_CALL, CallMarkup, END_THINK, GRANITE_CALL, Markup, OPEN_CALL, Phrases, THINK,
    tokenizer::Tokenizer,
};

/// Granite 3.2's and Granite 3.3's. A template that asks for them spells them out.
static PHRASES: [Phrases; 2] = [
    Phrases {
        think: "Here is my thought process:",
        end_think: "Here is my response:",
        answer: "",
        end_answer: "",
    },
    Phrases { think: THINK, end_think: END_THINK, answer: "<response>", end_answer: "</response>" },
];

/// Text that no template has, to be looked for in what it renders.
const SOUGHT: &str = "weir_probe";

pub struct Features {
    pub markup: Markup,
    /// Otherwise an assistant's calls have to be written into its content.
    pub shows_calls: bool,
    /// The role of a tool's result. Without one, results have to be a user's message.
    pub result_role: Option<&'static str>,
    pub shows_system: bool,
    /// It reads `enable_thinking`.
    pub has_thinking_switch: bool,
    /// Granite 3.0 and 3.3 open their calls with their token, and 3.1 with text. Their templates
    /// differ in the role that lists the tools.
    pub opens_list_with_token: bool,
}

impl Features {
    /// `render` runs the template on a context. Fails if the template cannot render.
    pub fn probe(
        source: &str,
        tokenizer: &Tokenizer,
        render: impl Fn(Value) -> Result<Text, Error>,
    ) -> Result<Self, Error> {
        let own_calls = own_calls(source, tokenizer);
        check(&render, own_calls.is_some())?;
        let shows = |messages: Value, tool: Option<&str>| {
            render(context(messages, tool)).is_ok_and(|text| text.contains(SOUGHT))
        };
        let user = json!({"role": "user", "content": "u"});
        let shows_loop = |argument: &str, role: &str, result: &str| {
            let [turn, result] = tool_loop(argument, role, result);
            shows(json!([user, turn, result]), Some("f"))
        };

        let own_calls = own_calls.filter(|_| shows(json!([user]), Some(SOUGHT)));
        let end_think = tokenizer.id(END_THINK);
        let asks_for = |phrases: &&Phrases| {
            [phrases.think, phrases.end_think, phrases.answer].iter().all(|p| source.contains(p))
        };
        Ok(Self {
            markup: Markup {
                think: end_think.and(tokenizer.id(THINK)),
                end_think,
                phrases: PHRASES.iter().find(asks_for).filter(|_| end_think.is_none()),
                pads_reasoning: true,
                calls: own_calls.or(Some(CallMarkup::Generic(tokenizer.id(OPEN_CALL)))),
            },
            shows_calls: own_calls.is_some() && shows_loop(SOUGHT, "tool", "r"),
            result_role: ["tool", "tool_response"]
                .into_iter()
                .find(|role| own_calls.is_some() && shows_loop("a", role, SOUGHT)),
            shows_system: shows(json!([{"role": "system", "content": SOUGHT}, user]), None),
            has_thinking_switch: source.contains("enable_thinking"),
            opens_list_with_token: source.contains("available_tools"),
        })
    }

    /// Whether the template has no call format that Weir knows, so that Weir describes the tools.
    pub fn is_generic(&self) -> bool {
        matches!(self.markup.calls, Some(CallMarkup::Generic(_)))
    }
}

fn context(messages: Value, tool: Option<&str>) -> Value {
    let mut context = json!({"messages": messages, "add_generation_prompt": true});
    if let Some(name) = tool {
        let properties = json!({"a": {"type": "string", "description": "d"}});
        let schema = json!({"type": "object", "properties": properties, "required": ["a"]});
        let function = json!({"name": name, "description": "d", "parameters": schema});
        context["tools"] = json!([{"type": "function", "function": function}]);
    }
    context
}

/// An assistant's call, and its result in `role`.
fn tool_loop(argument: &str, role: &str, result: &str) -> [Value; 2] {
    let function = json!({"name": "f", "arguments": {"a": argument}});
    let call = json!({"id": "123456789", "type": "function", "function": function});
    [
        json!({"role": "assistant", "content": "", "tool_calls": [call]}),
        json!({"role": role, "tool_call_id": call["id"], "content": result}),
    ]
}

/// Fails if an everyday conversation comes to something unsupported, or if the template is at fault in
/// all of them. One that only refuses them may take other input.
fn check(render: impl Fn(Value) -> Result<Text, Error>, gets_tools: bool) -> Result<(), Error> {
    let [system, user] = ["system", "user"].map(|role| json!({"role": role, "content": "t"}));
    let assistant = json!({"role": "assistant", "content": "t", "reasoning_content": "t"});
    let [turn, result] = tool_loop("a", "tool", "r");
    let mut samples = vec![
        context(json!([user]), None),
        context(json!([system, user]), None),
        context(json!([user, assistant]), None),
    ];
    samples.extend([true, false].map(|thinks| {
        let mut sample = context(json!([user, assistant, user]), None);
        (sample["thinking"], sample["enable_thinking"]) = (thinks.into(), thinks.into());
        sample
    }));
    samples.extend(gets_tools.then(|| context(json!([user, turn, result]), Some("f"))));

    let count = samples.len();
    let errors: Vec<_> = samples.into_iter().filter_map(|sample| render(sample).err()).collect();
    let first_with = |fault| errors.iter().find(|error| error.fault == fault);
    match first_with(Fault::Unsupported) {
        Some(error) => return Err(error.clone()),
        None if errors.len() < count => {}
        None if first_with(Fault::Input).is_none() => return Err(errors[0].clone()),
        None => {
            tracing::warn!("the chat template does not render a plain conversation: {}", errors[0]);
        }
    }
    Ok(())
}

/// The calls that a template has its model write, if the tokenizer has the tokens for them.
pub fn own_calls(source: &str, tokenizer: &Tokenizer) -> Option<CallMarkup> {
    // Some templates put XML between the same two tokens.
    let is_xml = ["<function=", "<arg_key>"].iter().any(|tag| source.contains(tag));
    if source.contains(OPEN_CALL) && !is_xml {
        let (open, close) = tokenizer.id(OPEN_CALL).zip(tokenizer.id(CLOSE_CALL))?;
        return Some(CallMarkup::Hermes { open, close });
    }
    tokenizer.id(GRANITE_CALL).filter(|_| source.contains(GRANITE_CALL)).map(CallMarkup::Granite)
}
