//! Python's `str`, `repr` and `json.dumps`. Strings keep their authors through all three.

use std::sync::Arc;

use deepseek_recipe_core::json::stringify_python_style;

use super::{
    Author, Result, Text, Value, lists,
    value::{Args, Kind},
};

impl Value {
    /// Python's `str`.
    pub(super) fn to_text(&self) -> Arc<Text> {
        match self {
            Self::Str(text) => text.clone(),
            Self::Undefined(_) => Arc::default(),
            _ => Arc::new(self.repr()),
        }
    }

    pub(super) fn repr(&self) -> Text {
        let mut text = Text::default();
        self.write_repr(&mut text);
        text
    }

    fn write_repr<'a>(&self, out: &'a mut Text) -> &'a mut Text {
        match self {
            Self::Undefined(_) => out.push_str("Undefined"),
            Self::None => out.push_str("None"),
            Self::Bool(flag) => out.push_str(if *flag { "True" } else { "False" }),
            Self::Int(integer) => out.push_str(&integer.to_string()),
            Self::Float(float) if float.is_finite() => {
                out.push_str(&stringify_python_style(&(*float).into()))
            }
            Self::Float(float) => out.push_str(&float.to_string().to_lowercase()),
            Self::Str(text) => {
                let quote = if text.contains('\'') && !text.contains('"') { "\"" } else { "'" };
                let escape = |run: &str| run.chars().map(|c| repr_char(c, quote)).collect();
                out.push_str(quote).push(&text.map(escape)).push_str(quote)
            }
            Self::Seq(kind, items) => {
                let (open, close) = match kind {
                    Kind::List | Kind::Generator => ("[".into(), "]"),
                    Kind::Tuple | Kind::Group => {
                        ("(".into(), if items.len() == 1 { ",)" } else { ")" })
                    }
                    Kind::View(name) => (format!("dict_{name}(["), "])"),
                };
                out.push_str(&open);
                for (index, item) in items.iter().enumerate() {
                    item.write_repr(out.push_str(if index == 0 { "" } else { ", " }));
                }
                out.push_str(close)
            }
            Self::Dict(dict) => {
                out.push_str("{");
                for (index, (key, item)) in dict.iter().enumerate() {
                    key.write_repr(out.push_str(if index == 0 { "" } else { ", " }));
                    item.write_repr(out.push_str(": "));
                }
                out.push_str("}")
            }
            Self::Object(_) => out.push_str("<object>"),
            Self::Function(_) => out.push_str("<function>"),
        }
    }
}

fn repr_char(c: char, quote: &str) -> String {
    // Rust and Python agree on what is printable, except for a combining mark that stands first.
    let is_printable = || format!(" {c}").escape_debug().count() == 2;
    match c {
        '\n' | '\r' | '\t' | '\\' => c.escape_default().to_string(),
        _ if quote.starts_with(c) => format!("\\{c}"),
        _ if matches!(c, ' '..='~') || is_printable() => c.into(),
        ..='\u{ff}' => format!("\\x{:02x}", c as u32),
        '\u{100}'..='\u{ffff}' => format!("\\u{:04x}", c as u32),
        _ => format!("\\U{:08x}", c as u32),
    }
}

/// transformers' `tojson`, which unlike Jinja's does not escape for HTML.
pub fn to_json(value: &Value, args: Args) -> Result<Value> {
    let [ascii, indent, separators, sorts] =
        args.bind(["ensure_ascii", "indent", "separators", "sort_keys"])?;
    let indent = indent.given().map(indentation).transpose()?;
    let (comma, colon) = match &*separators.items()? {
        [comma, colon] => (comma.to_text(), colon.to_text()),
        [] => {
            let comma = if indent.is_some() { "," } else { ", " };
            (Value::from(comma).to_text(), Value::from(": ").to_text())
        }
        _ => return Err(separators.is_not("a pair of separators")),
    };
    let json = Json { ascii: ascii.is_true(), sorts: sorts.is_true(), indent, comma, colon };
    let mut text = Text::default();
    json.write(value, 0, &mut text)?;
    Ok(text.into())
}

/// A string, or a number of spaces.
pub fn indentation(width: &Value) -> Result<Text> {
    match width {
        Value::Str(text) => Ok(Text::clone(text)),
        _ => Text::new(" ", Author::Template).repeated(width.int()?),
    }
}

struct Json {
    ascii: bool,
    sorts: bool,
    indent: Option<Text>,
    comma: Arc<Text>,
    colon: Arc<Text>,
}

impl Json {
    fn write(&self, value: &Value, depth: usize, out: &mut Text) -> Result<()> {
        match value {
            Value::None => out.push_str("null"),
            Value::Bool(flag) => out.push_str(if *flag { "true" } else { "false" }),
            Value::Int(_) | Value::Float(_) => {
                out.push_str(&value.repr().replace("nan", "NaN").replace("inf", "Infinity"))
            }
            Value::Str(text) => {
                out.push_str("\"").push(&text.map(|run| self.escape(run))).push_str("\"")
            }
            Value::Seq(_, items) => {
                let items = items.iter().map(|item| (None, item));
                self.write_items(items, depth, out.push_str("["))?.push_str("]")
            }
            Value::Dict(dict) => {
                let mut keys: Vec<_> = dict.keys().cloned().collect();
                if self.sorts {
                    keys = lists::sorted(&keys, false, |key| Ok(key.clone()))?;
                }
                let fields = keys.iter().filter_map(|key| Some((Some(key), dict.get(key)?)));
                self.write_items(fields, depth, out.push_str("{"))?.push_str("}")
            }
            _ => return Err(value.is_not("JSON")),
        };
        Ok(())
    }

    fn write_items<'a, 'o>(
        &self,
        items: impl Iterator<Item = (Option<&'a Value>, &'a Value)>,
        depth: usize,
        out: &'o mut Text,
    ) -> Result<&'o mut Text> {
        let mut is_empty = true;
        for (key, item) in items {
            if !std::mem::take(&mut is_empty) {
                out.push(&self.comma);
            }
            self.new_line(depth + 1, out);
            if let Some(key) = key {
                let quote = if matches!(key, Value::Str(_)) { "" } else { "\"" };
                self.write(key, depth, out.push_str(quote))?;
                out.push_str(quote).push(&self.colon);
            }
            self.write(item, depth + 1, out)?;
        }
        if !is_empty {
            self.new_line(depth, out);
        }
        Ok(out)
    }

    fn new_line(&self, depth: usize, out: &mut Text) {
        if let Some(indent) = &self.indent {
            (0..depth).fold(out.push_str("\n"), |out, _| out.push(indent));
        }
    }

    fn escape(&self, run: &str) -> String {
        let quoted = serde_json::Value::from(run).to_string();
        let escaped = &quoted[1..quoted.len() - 1];
        if !self.ascii {
            return escaped.into();
        }
        let unit = |unit| match u8::try_from(unit) {
            Ok(byte @ ..=b'~') => char::from(byte).to_string(),
            _ => format!("\\u{unit:04x}"),
        };
        escaped.encode_utf16().map(unit).collect()
    }
}
