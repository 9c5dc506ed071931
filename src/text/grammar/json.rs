//! Rules for the values of a schema's graph, written as JSON.

use super::{
    members::{Members, Punctuation},
    rules::{Rules, literal, repeated},
    schema::{ANY_VALUE, Array, Form, Graph, NodeId, Object},
    terms::{Escapes, Node, Term},
};

/// Any eight characters of whitespace, and an indentation after them. It is bounded, or a model that
/// is unsure of the next key pads for ever.
const WHITESPACE: &str = r"[ \t\r\n]{0,8}|[ \t\r\n]{0,7}\n[ \t]{0,64}";

/// A choice of escapes for each character keeps the lexer from merging words that begin alike, which
/// a longer `enum` needs.
const MAX_FULLY_SPELLED_BYTES: usize = 4 << 10;

/// A lexeme for `text`, in which each space stands for optional whitespace.
///
/// Whitespace always belongs to the same side of the same mark. While a value may still fit several
/// rules, the longest lexeme would otherwise rule out those that divide the text differently.
pub fn spaced(text: &str, rules: &mut Rules) -> String {
    let gap = rules.terms.regex(WHITESPACE);
    let parts: Vec<_> = text.split(' ').flat_map(|part| [gap, rules.terms.text(part)]).collect();
    let term = rules.terms.sequence(&parts[1..]);
    rules.lexeme(term)
}

/// Writes one graph's rules, whose names begin with `id`.
pub struct Json<'a> {
    pub graph: &'a Graph<'a>,
    pub id: &'a str,
    pub strict: bool,
}

impl Json<'_> {
    /// The rule for a node. All graphs share the one for any value.
    pub fn name(&self, node: NodeId) -> String {
        if node == ANY_VALUE { "json".into() } else { format!("{}n{node}", self.id) }
    }

    /// Defines the rule for every node, and returns the root's.
    pub fn define(&self, rules: &mut Rules) -> Result<String, String> {
        self.define_values(rules)?;
        self.define_node(self.graph.root, rules)?;
        Ok(self.name(self.graph.root))
    }

    /// Leaves out a root of objects, which no value inside it ever leads back to.
    pub fn define_values(&self, rules: &mut Rules) -> Result<(), String> {
        if let Some(why) = self.graph.unenforced.as_ref().filter(|_| self.strict) {
            return Err(why.to_string());
        }
        let mut nodes = (0..self.graph.nodes.len()).filter(|&node| node != self.graph.root);
        nodes.try_for_each(|node| self.define_node(node, rules))
    }

    fn define_node(&self, node: NodeId, rules: &mut Rules) -> Result<(), String> {
        let (name, forms) = (self.name(node), &self.graph.nodes[node]);
        if forms.is_empty() || rules.is_defined(&name) {
            return Ok(());
        }
        let mut alternatives = Vec::new();
        for (index, form) in forms.iter().enumerate() {
            let id = format!("{name}f{index}");
            alternatives.push(match form {
                Form::Scalar(term) => rules.lexeme(*term),
                Form::String(term) => string(*term, escapes_for(*term, rules), rules),
                Form::Array(array) => self.array(&id, array, rules),
                Form::Object(object) => self.object(id, object, rules)?,
            });
        }
        rules.define(&name, &alternatives);
        rules.check()
    }

    fn array(&self, id: &str, Array { prefix, rest, count }: &Array, rules: &mut Rules) -> String {
        let [open, comma, close] = ["[ ", " , ", " ]"].map(|mark| spaced(mark, rules));
        let later = prefix.len() as u32 + 1;
        let mut items = rest.map(|rest| {
            let (item, max) = (self.name(rest), count.max.map(|max| max - later));
            let more = repeated(&format!("{comma} {item}"), count.min.saturating_sub(later), max);
            format!("{item} {more}")
        });
        for (at, &item) in prefix.iter().enumerate().rev() {
            let optional = if at + 1 < count.min as usize { "" } else { "?" };
            let more = items.map(|items| format!("({comma} {items}){optional}"));
            let name = format!("{id}i{at}");
            rules.define(&name, &[format!("{} {}", self.name(item), more.unwrap_or_default())]);
            items = Some(name);
        }
        let empty = (count.min == 0).then(|| format!("{open} \"]\""));
        let filled = items.map(|items| format!("{open} {items} {close}"));
        empty.into_iter().chain(filled).collect::<Vec<_>>().join(" | ")
    }

    fn object(&self, id: String, object: &Object, rules: &mut Rules) -> Result<String, String> {
        let [open, separator, close, colon] = ["{ ", " , ", " }", " : "].map(|m| spaced(m, rules));
        let punctuation = &Punctuation { open, separator, close, close_empty: literal("}") };
        // A model that wants another key would take a backslash as its way out of a forced one.
        let escapes = if object.extras.is_empty() { Escapes::Usual } else { Escapes::All };
        let names = object.members.iter().map(|it| (rules.terms.text(it.name), it.value));
        let names: Vec<_> = names.collect();
        let [declared, extras] = [&names, &object.extras].map(|members| {
            let member = |&(keys, value): &(Term, NodeId)| {
                format!("{} {colon} {}", string(keys, escapes, rules), self.name(value))
            };
            members.iter().map(member).collect()
        });
        Members { object, declared, extras, punctuation }.define(&id, self.strict, rules)?;
        Ok(id)
    }
}

/// A lexeme for the JSON strings whose values are in `term`.
pub fn string(term: Term, escapes: Escapes, rules: &mut Rules) -> String {
    let spelled = rules.terms.json_string(term, escapes);
    rules.lexeme(spelled)
}

fn escapes_for(term: Term, rules: &Rules) -> Escapes {
    let bytes = |part| match &*rules.terms.node(part) {
        Node::Listed(words) => words.iter().map(String::len).sum(),
        _ => 0,
    };
    match rules.terms.with_parts(&[term]).into_iter().map(bytes).sum() {
        ..=MAX_FULLY_SPELLED_BYTES => Escapes::All,
        _ => Escapes::Whole,
    }
}
