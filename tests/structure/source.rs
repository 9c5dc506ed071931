//! Reads Rust source as tokens and lists the paths and the strings in its product code.
//!
//! Comments and everything under `#[cfg(test)]` are left out.

use std::fs;
use std::path::Path;

use proc_macro2::{Delimiter, TokenStream, TokenTree};

/// One path in the source, such as `std::fs::read`, or one leaf of a `use` tree.
pub struct Mention {
    /// `file:line`.
    pub place: String,
    /// The module that it stands in, from the crate's root.
    pub module: Vec<String>,
    /// Begins with `crate` if it was written with `crate`, `self` or `super`.
    pub path: Vec<String>,
}

#[derive(Default)]
pub struct Source {
    /// The modules of `lib.rs`, in the order of their declarations.
    pub layers: Vec<String>,
    pub mentions: Vec<Mention>,
    /// Each plain string literal, after its file.
    pub strings: Vec<(String, String)>,
    test_modules: Vec<Vec<String>>,
}

impl Source {
    pub fn read(src: &Path) -> Self {
        let mut files = Vec::new();
        read_files(src, "", &mut files);
        Self::parse(&files)
    }

    /// `files` pairs a path below `src/` with its text.
    pub fn parse(files: &[(impl AsRef<str>, impl AsRef<str>)]) -> Self {
        let mut source = Self::default();
        for (file, text) in files {
            let file = file.as_ref();
            let tokens = text.as_ref().parse().unwrap_or_else(|error| panic!("{file}: {error}"));
            source.scan(file, &module_of(file), &[], tokens);
        }
        source.mentions.retain(|mention| {
            !source.test_modules.iter().any(|tests| mention.module.starts_with(tests))
        });
        source
    }

    /// `prefix` is what precedes the braces of a `use` tree.
    fn scan(&mut self, file: &str, module: &[String], prefix: &[String], stream: TokenStream) {
        use TokenTree::{Group, Ident, Literal, Punct};
        let tokens: Vec<TokenTree> = stream.into_iter().collect();
        let mut rest = tokens.as_slice();
        while !rest.is_empty() {
            rest = match rest {
                [Punct(hash), Group(attribute), item @ ..]
                    if hash.as_char() == '#' && is_test_only(attribute) =>
                {
                    self.skip_item(module, item)
                }
                [Ident(keyword), Ident(name), body, after @ ..] if keyword == "mod" => {
                    if let Group(body) = body {
                        self.scan(file, &joined(module, name), &[], body.stream());
                    } else if file == "lib.rs" {
                        self.layers.push(name.to_string());
                    }
                    after
                }
                // A doc comment.
                [Ident(doc), Punct(_), Literal(_)] if doc == "doc" => &[],
                [Ident(_), ..] => self.scan_path(file, module, prefix, rest),
                [Group(group), after @ ..] => {
                    self.scan(file, module, prefix, group.stream());
                    after
                }
                [Literal(literal), after @ ..] => {
                    let text = literal.to_string();
                    let text = text.strip_prefix('"').and_then(|text| text.strip_suffix('"'));
                    self.strings.extend(text.map(|text| (file.into(), text.into())));
                    after
                }
                _ => &rest[1..],
            };
        }
    }

    /// Records the path that `tokens` begin with, and returns what follows it.
    fn scan_path<'t>(
        &mut self,
        file: &str,
        module: &[String],
        prefix: &[String],
        tokens: &'t [TokenTree],
    ) -> &'t [TokenTree] {
        let place = format!("src/{file}:{}", tokens[0].span().start().line);
        let (mut path, mut rest) = (prefix.to_vec(), tokens);
        while let [TokenTree::Ident(name), after @ ..] = rest {
            path.push(name.to_string());
            let continues = matches!(after, [first, second, ..] if is_punct(first, ':') && is_punct(second, ':'));
            rest = if continues { &after[2..] } else { after };
            match rest.first() {
                _ if !continues => break,
                Some(TokenTree::Group(tree)) => {
                    self.scan(file, module, &path, tree.stream());
                    return &rest[1..];
                }
                _ => {}
            }
        }
        self.mentions.push(Mention {
            place,
            module: module.to_vec(),
            path: from_crate_root(module, path),
        });
        rest
    }

    /// The string literals of product code that `is_wanted` picks by their top module and their text.
    pub fn strings_where(&self, is_wanted: impl Fn(&str, &str) -> bool) -> Vec<String> {
        let wanted = self.strings.iter().filter(|(file, text)| {
            let module = module_of(file);
            !self.test_modules.iter().any(|tests| module.starts_with(tests))
                && is_wanted(module.first().map_or("", String::as_str), text)
        });
        wanted.map(|(file, text)| format!("src/{file}: {text}")).collect()
    }

    /// Returns what follows the item, field or statement that `tokens` begin with.
    fn skip_item<'t>(&mut self, module: &[String], tokens: &'t [TokenTree]) -> &'t [TokenTree] {
        let mut angle_depth = 0;
        for (index, token) in tokens.iter().enumerate() {
            angle_depth = (angle_depth + i32::from(is_punct(token, '<'))
                - i32::from(is_punct(token, '>')))
            .max(0);
            let is_body =
                matches!(token, TokenTree::Group(group) if group.delimiter() == Delimiter::Brace);
            if is_body || is_punct(token, ';') || is_punct(token, ',') && angle_depth == 0 {
                if let [.., TokenTree::Ident(keyword), TokenTree::Ident(name)] = &tokens[..index]
                    && keyword == "mod"
                {
                    self.test_modules.push(joined(module, name));
                }
                return &tokens[index + 1..];
            }
        }
        &[]
    }
}

fn module_of(file: &str) -> Vec<String> {
    let stem = file.trim_end_matches(".rs").trim_end_matches("/mod");
    stem.split('/').filter(|_| !["lib", "main"].contains(&stem)).map(String::from).collect()
}

pub fn read_files(folder: &Path, prefix: &str, files: &mut Vec<(String, String)>) {
    for entry in fs::read_dir(folder).unwrap().map(Result::unwrap) {
        let name = format!("{prefix}{}", entry.file_name().display());
        if entry.path().is_dir() {
            read_files(&entry.path(), &format!("{name}/"), files);
        } else if name.ends_with(".rs") {
            files.push((name, fs::read_to_string(entry.path()).unwrap()));
        }
    }
}

fn is_test_only(attribute: &proc_macro2::Group) -> bool {
    let text = attribute.stream().to_string().replace(' ', "");
    ["cfg(test)", "cfg(doctest)", "cfg(any(test,fuzzing))"].contains(&text.as_str())
        || text.starts_with("cfg(all(test,")
}

fn is_punct(token: &TokenTree, character: char) -> bool {
    matches!(token, TokenTree::Punct(punct) if punct.as_char() == character)
}

fn joined(module: &[String], name: &proc_macro2::Ident) -> Vec<String> {
    [module, &[name.to_string()]].concat()
}

fn from_crate_root(module: &[String], path: Vec<String>) -> Vec<String> {
    let relative =
        path.iter().take_while(|segment| *segment == "self" || *segment == "super").count();
    // A lone `self` is a method's receiver.
    if relative == 0 || path.len() == 1 {
        return path;
    }
    let up = path[..relative].iter().filter(|segment| *segment == "super").count();
    [&["crate".to_owned()], &module[..module.len().saturating_sub(up)], &path[relative..]].concat()
}
