//! The byte-order mark, which editors and shells on Windows put at the start of UTF-8 text.

pub fn strip(text: &str) -> &str {
    text.trim_start_matches('\u{FEFF}')
}
