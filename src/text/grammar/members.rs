//! Rules for the members of an object, which come in any order, each at most once.
//!
//! Fixing the order would make the model skip the members that it meant to write later. A rule's
//! parameter remembers what has been written:
//!
//! ```text
//! bits 0..48, or 0..60   one for each declared member, the required ones first
//! bits 48..60            the members that are not required, if their number is bounded
//! bits 60..64            the undeclared members that came while a required one was missing
//! ```

use super::{
    rules::Rules,
    schema::{Count, Object},
};

const COUNT_BITS: &str = "[48:60]";
const MAX_COUNTED: u32 = (1 << 12) - 1;
const STRAY_BITS: &str = "[60:64]";

/// A model that has not been shown the schema wants to end the object without a required member, and
/// when it may not, it invents keys. With `strict`, the required ones must come after this many.
const MAX_STRAYS: u32 = 8;

/// The rules or lexemes around and between members.
pub struct Punctuation {
    pub open: String,
    pub separator: String,
    pub close: String,
    /// What follows `open` in an object without members.
    pub close_empty: String,
}

/// An object, with the body of a rule for each of its members and each of its sets of other keys.
pub struct Members<'a> {
    pub object: &'a Object<'a>,
    pub declared: Vec<String>,
    pub extras: Vec<String>,
    pub punctuation: &'a Punctuation,
}

impl Members<'_> {
    /// Defines `id` as the object. With `strict`, it is an error to allow any other.
    pub fn define(self, id: &str, strict: bool, rules: &mut Rules) -> Result<(), String> {
        let Punctuation { open, separator, close, .. } = self.punctuation;
        let members = self.object.members.iter().zip(&self.declared);
        let (mut tracked, optional): (Vec<_>, Vec<_>) = members.partition(|(it, _)| it.is_required);
        let (required, has_extras) = (tracked.len(), !self.extras.is_empty());
        tracked.extend(optional);
        let mut tracked: Vec<_> = tracked.into_iter().map(|(_, body)| body.clone()).collect();

        let Count { min, max } = self.object.count;
        let mut count = Count {
            min: min.saturating_sub(required as u32),
            max: max
                .filter(|&max| has_extras || (max as usize) < tracked.len())
                .map(|max| max - required as u32),
        };
        let room = if count == Count::default() { 60 } else { 48 };
        if strict && required > room {
            if required < tracked.len() || has_extras {
                return Err(format!("an object requires over {room} keys, and allows others"));
            }
            let members = tracked.join(&format!(" {separator} "));
            rules.define(id, &[format!("{open} {members} {close}")]);
            return Ok(());
        }
        // These may be repeated, which leaves an object as valid as it was, but for its count.
        let untracked = tracked.split_off(room.min(tracked.len()));
        let bounds_strays =
            strict && self.object.is_open_by_default && has_extras && untracked.is_empty();
        let loose = [untracked, self.extras].concat();
        let is_countable = required <= room && count.max.unwrap_or(count.min) <= MAX_COUNTED;
        if strict && (!is_countable || (count.min > 1 && !loose.is_empty())) {
            return Err("`minProperties` or `maxProperties`: these keys cannot be counted".into());
        }
        if !is_countable {
            count = Count::default();
        }
        let required = required.min(room);
        let order = AnyOrder { id, tracked, required, loose, count, bounds_strays };
        order.define(self.punctuation, rules);
        Ok(())
    }
}

struct AnyOrder<'a> {
    id: &'a str,
    /// The members that have a bit. The first `required` of them must come.
    tracked: Vec<String>,
    required: usize,
    loose: Vec<String>,
    /// Of the members that are not required.
    count: Count,
    bounds_strays: bool,
}

impl AnyOrder<'_> {
    fn define(&self, punctuation: &Punctuation, rules: &mut Rules) {
        let Self { id, required, count, .. } = *self;
        let Punctuation { open, separator, close, close_empty } = punctuation;
        let (is_counted, has_loose) = (count != Count::default(), !self.loose.is_empty());
        let has_required = (required > 0).then(|| format!("is_ones([0:{required}])"));
        let lacks_required = has_required.as_ref().map(|has| format!("not({has})"));
        let has_room = count.max.map(|max| format!("lt({COUNT_BITS}, {max})"));
        let has_enough = (count.min > 0).then(|| format!("ge({COUNT_BITS}, {})", count.min));
        if has_loose {
            rules.define(&format!("{id}loose"), &self.loose);
        }
        // Left recursion, so that the parser's rows do not grow with a long run.
        let run = format!("{id}loose ({separator} {id}loose)*");

        let mut whole = Vec::new();
        if required == 0 && count.min == 0 {
            whole.push(format!("{open} {close_empty}"));
        }
        if self.tracked.is_empty() && !(is_counted && has_loose) {
            whole.extend(has_loose.then(|| format!("{open} {run} {close}")));
            return rules.define(id, &whole);
        }
        whole.push(format!("{open} {id}next::0x0"));
        rules.define(id, &whole);

        let after_optional = format!("{id}{}", if is_counted { "counted" } else { "rest" });
        let mut single = Vec::new();
        for (bit, member) in self.tracked.iter().enumerate() {
            let is_new = Some(format!("bit_clear({bit})"));
            let (rest, condition) = match bit < required {
                true => (format!("{id}rest"), is_new),
                false => (after_optional.clone(), both(&is_new, &has_room)),
            };
            single.push(only_if(format!("{member} {rest}::set_bit({bit})"), &condition));
        }
        let closing = only_if(close.clone(), &both(&has_required, &has_enough));
        let mut next = vec![format!("{id}single::_")];
        if is_counted {
            // Without a condition, llguidance takes the rule for an alias and drops the increment.
            let counted = format!("{id}rest::incr({COUNT_BITS}) %if ge({COUNT_BITS}, 0)");
            rules.define(&format!("{id}counted::_"), &[counted]);
            single
                .extend(has_loose.then(|| only_if(format!("{id}loose {id}counted::_"), &has_room)));
        } else if has_loose {
            let may_run = has_required.filter(|_| self.bounds_strays);
            if may_run.is_some() {
                let may_stray = Some(format!("lt({STRAY_BITS}, {MAX_STRAYS})"));
                let stray = format!("{id}loose {id}rest::incr({STRAY_BITS})");
                single.push(only_if(stray, &both(&lacks_required, &may_stray)));
            }
            next.push(only_if(format!("{run} {id}ran::_"), &may_run));
            let ran = [closing.clone(), format!("{separator} {id}single::_")];
            rules.define(&format!("{id}ran::_"), &ran);
        }
        // A separator must have a member to lead to.
        let has_unwritten =
            (!has_loose).then(|| format!("not(is_ones([0:{}]))", self.tracked.len()));
        let may_go_on = both(&has_room, &has_unwritten).map(|may_add| match &lacks_required {
            Some(must_add) => format!("or({must_add}, {may_add})"),
            None => may_add,
        });
        let rest = [closing, only_if(format!("{separator} {id}next::_"), &may_go_on)];
        rules.define(&format!("{id}rest::_"), &rest);
        rules.define(&format!("{id}next::_"), &next);
        rules.define(&format!("{id}single::_"), &single);
    }
}

/// `None` is the condition that always holds.
fn both(a: &Option<String>, b: &Option<String>) -> Option<String> {
    a.iter().chain(b).cloned().reduce(|a, b| format!("and({a}, {b})"))
}

fn only_if(alternative: String, condition: &Option<String>) -> String {
    match condition {
        Some(condition) => format!("{alternative} %if {condition}"),
        None => alternative,
    }
}
