//! Parses with minijinja, after respelling what it would read otherwise than transformers does.

use minijinja::{
    machinery::{self, Token, ast::Stmt},
    syntax::SyntaxConfig,
};

use super::Result;

pub fn parse<T>(source: &str, read: impl FnOnce(&Stmt) -> T) -> Result<T> {
    let syntax = SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?;
    // Jinja reads every kind of line ending as a newline.
    let source = source.replace("\r\n", "\n").replace('\r', "\n");
    let source = respelled(&source, &syntax);
    Ok(read(&machinery::parse(&source, "template", syntax)?))
}

fn respelled(source: &str, syntax: &SyntaxConfig) -> String {
    // The parser will report a token that cannot be read.
    let tokens = machinery::tokenize(source, false, syntax.clone()).map_while(Result::ok);
    let (tokens, mut out, mut copied) = (tokens.collect::<Vec<_>>(), String::new(), 0);
    for window in tokens.windows(3) {
        let [(before, _), (token, span), (after, _)] = window else { continue };
        let range = span.start_offset as usize..span.end_offset as usize;
        let spelling = match (before, token, after) {
            // This tag marks text for training. All that it does to a prompt is to open a scope.
            (Token::BlockStart, Token::Ident("generation"), _) => "with".into(),
            (Token::BlockStart, Token::Ident("endgeneration"), _) => "endwith".into(),
            (_, Token::Colon, Token::BlockEnd) => " ".into(),
            (_, Token::String(_), _) => string_literal(&source[range.clone()]),
            _ => continue,
        };
        out += &source[copied..range.start];
        out += &spelling;
        copied = range.end;
    }
    out + &source[copied..]
}

/// Python's escapes that minijinja lacks, and JSON's `\/`, which Python lacks.
fn string_literal(mut rest: &str) -> String {
    let mut out = String::new();
    while let Some((before, escape)) = rest.split_once('\\') {
        let wide = || char::from_u32(u32::from_str_radix(escape.get(1..9)?, 16).ok()?);
        let (spelling, length) = match escape.chars().next().unwrap_or('\\') {
            'a' => (r"\x07".into(), 1),
            'v' => (r"\x0b".into(), 1),
            '/' => (r"\\/".into(), 1),
            '\n' => (String::new(), 1),
            'U' if let Some(c) = wide().filter(|c| !c.is_ascii()) => (c.into(), 9),
            other => (format!("\\{other}"), other.len_utf8()),
        };
        out += before;
        out += &spelling;
        rest = escape.get(length..).unwrap_or_default();
    }
    out + rest
}
