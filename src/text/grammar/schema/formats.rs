//! The patterns of JSON Schema's string formats.

const DATE: &str = "([0-9]{4}-((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)\
    |(0[13578]|1[02])-31)|([0-9]{2}(0[48]|[2468][048]|[13579][26])|([02468][048]|[13579][26])00)-02-29)";
const TIME: &str = "(([01][0-9]|2[0-3])(:[0-5][0-9]){2}([.][0-9]+)?\
    ([Zz]|[-+]([01][0-9]|2[0-3]):[0-5][0-9])|23:59:60([.][0-9]+)?([Zz]|[-+]00:00))";
const DURATION: &str = r"P(\d+W|(?=.)(\d+Y)?(\d+M)?(\d+D)?(T(?=.)(\d+H)?(\d+M)?(\d+(\.\d+)?S)?)?)";
const OCTET: &str = "(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])";
const HEX: &str = "[0-9A-Fa-f]";
const LABEL: &str = "[0-9A-Za-z]([-0-9A-Za-z]{0,61}[0-9A-Za-z])?";
const POINTER: &str = "(/([^/~]|~[01])*)*";

/// The standard's other formats. One that it does not define says nothing about a value.
const UNSUPPORTED: [&str; 6] =
    ["idn-email", "idn-hostname", "iri", "iri-reference", "regex", "uri-template"];

/// The pattern that a whole string must match, if any.
pub fn pattern(format: &str) -> Result<Option<String>, String> {
    Ok(Some(match format {
        "date" => DATE.into(),
        "time" => TIME.into(),
        "date-time" => format!("{DATE}[Tt]{TIME}"),
        "duration" => DURATION.into(),
        "email" => email(),
        "hostname" => format!("(?=.{{1,253}}$){LABEL}([.]{LABEL})*"),
        "ipv4" => ipv4(),
        "ipv6" => ipv6(),
        "uri" => uri(false),
        "uri-reference" => uri(true),
        "uuid" => format!("{HEX}{{8}}(-{HEX}{{4}}){{3}}-{HEX}{{12}}"),
        "json-pointer" => POINTER.into(),
        "relative-json-pointer" => format!("(0|[1-9][0-9]*)(#|{POINTER})"),
        _ if UNSUPPORTED.contains(&format) => return Err(format!("`{format}` is not supported")),
        _ => return Ok(None),
    }))
}

fn ipv4() -> String {
    format!("{OCTET}([.]{OCTET}){{3}}")
}

/// Eight groups, of which `::` stands for at least one, and an IPv4 address for the last two.
fn ipv6() -> String {
    let group = format!("{HEX}{{1,4}}");
    let last_two = format!("({group}:{group}|{})", ipv4());
    let shortened = (0..=7).map(|after: u32| {
        let before = 6u32.checked_sub(after).map(|n| format!("(({group}:){{0,{n}}}{group})?"));
        let after = match after {
            0 => String::new(),
            1 => group.clone(),
            _ => format!("({group}:){{{}}}{last_two}", after - 2),
        };
        format!("|{}::{after}", before.unwrap_or_default())
    });
    format!("(({group}:){{6}}{last_two}{})", shortened.collect::<String>())
}

/// RFC 5321's mailbox.
fn email() -> String {
    let atom = "[-0-9A-Za-z!#$%&'*+/=?^_`{|}~]+";
    let local = format!(r#"({atom}([.]{atom})*|"([ !#-\[\]-~]|\\[ -~])*")"#);
    format!(r"{local}@({LABEL}([.]{LABEL})*|\[({}|IPv6:{})\])", ipv4(), ipv6())
}

/// RFC 3986's.
fn uri(may_be_relative: bool) -> String {
    let plain = "-0-9A-Za-z._~!$&'()*+,;=";
    let letter = |more: &str| format!("([{plain}{more}]|%{HEX}{{2}})");
    let literal = format!(r"\[({}|[Vv]{HEX}+[.][{plain}:]+)\]", ipv6());
    let authority = format!("({}*@)?({literal}|{}*)(:[0-9]*)?", letter(":"), letter(""));
    let (segment, query) = (letter(":@"), letter(":@/?"));
    let path = |first: &str| {
        format!("(//{authority}(/{segment}*)*|(/{segment}+|{first}+)(/{segment}*)*|/?)")
    };
    let absolute = format!("[A-Za-z][-0-9A-Za-z+.]*:{}", path(&segment));
    let relative = if may_be_relative { format!("|{}", path(&letter("@"))) } else { String::new() };
    format!("({absolute}{relative})([?]{query}*)?(#{query}*)?")
}
