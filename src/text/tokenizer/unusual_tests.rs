//! Long runs, and tokenizers with other splitters, normalisers and added tokens than DeepSeek's.

use serde_json::{Value, json};

use super::{tests::whole, *};
use crate::text::fixtures::{flash, tiny, tiny_dir, tokens};

/// The tiny tokenizer with `changes` to its file, and with more tokens, each with one flag set.
fn changed(changes: Value, added: &[(&str, &str)]) -> Tokenizer {
    let file = std::fs::read_to_string(tiny_dir().join("tokenizer.json")).unwrap();
    let mut file: Value = serde_json::from_str(&file).unwrap();
    file.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    for ((content, flag), id) in added.iter().zip(tiny().tokenizer.vocab()..) {
        let mut token = json!({"id": id, "content": content, "special": false, "normalized": false,
                               "single_word": false, "lstrip": false, "rstrip": false});
        token[*flag] = true.into();
        file["added_tokens"].as_array_mut().unwrap().push(token);
    }
    Tokenizer::from_json(&file.to_string()).unwrap()
}

fn as_client(tokenizer: &Tokenizer, text: &str) -> Result<Vec<u32>, EncodeError> {
    tokenizer.encode(&tokenizer.quote(text), Source::Template, usize::MAX)
}

#[test]
fn no_cut_changes_the_tokens_of_any_kind_of_tokenizer() {
    let byte_level = |prefix: bool| json!({"pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": prefix, "trim_offsets": true}});
    let unusual = [
        changed(byte_level(false), &[("a b", ""), ("я,", ""), ("  ", ""), ("x1", "rstrip")]),
        changed(byte_level(true), &[("<m>", "lstrip"), ("-b", "single_word")]),
        changed(json!({"normalizer": {"type": "NFKC"}}), &[]),
    ];
    let pieces =
        "a|b|B|x1|12|я|ω|水|の|カ|한|é|ก|'s| |  |\n|\r\n|,|.|\"|-|+|/|，|。|<m>|<think>|\u{338}";
    let (pieces, mut random) = (pieces.split('|').collect::<Vec<_>>(), fastrand::Rng::with_seed(1));
    for tokenizer in unusual.iter().chain(flash().map(|flash| &*flash.tokenizer)) {
        let mut cuts = 0;
        for _ in 0..300 {
            let text: String = (0..10).map(|_| pieces[random.usize(..pieces.len())]).collect();
            let expected = whole(tokenizer, &text, false);
            assert_eq!(
                tokenizer.encode(&text, Source::Bare, usize::MAX).unwrap(),
                expected,
                "{text:?}"
            );
            let gap = |start| tokenizer.cuts.first_gap(&tokenizer.inner, &text, start);
            for gap in std::iter::successors(gap(0), |&last| gap(last)) {
                let halves = [&text[..gap], &text[gap..]].map(|half| whole(tokenizer, half, false));
                assert_eq!(halves.concat(), expected, "{text:?} at {gap}");
                cuts += 1;
            }
        }
        assert!(cuts > 10, "{cuts}");
    }
}

#[test]
fn encoded_data_and_other_scripts_have_places_for_cuts() {
    for unit in
        ["9f86d081", "QUJD+g/=", r#"{"a":1,"b":[2]}"#, "вода течёт ", "물이 흐른다 ", "みず、"]
    {
        let text = unit.repeat(3 * CHUNK_BYTES / unit.len());
        let tokenizer = &tiny().tokenizer;
        assert!(tokenizer.chunks(&text).all(|chunk| chunk.len() < CHUNK_BYTES + 32), "{unit}");
        assert_eq!(tokens(tokenizer, &text), whole(tokenizer, &text, false));
    }
}

#[test]
fn a_run_without_a_place_for_a_cut_is_encoded_whole_or_refused() {
    let tokenizer = &tiny().tokenizer;
    for unit in ["in", "水", "7", " ", "🌊"] {
        let text = unit.repeat(3 * CHUNK_BYTES);
        assert_eq!(tokens(tokenizer, &text), whole(tokenizer, &text, false));
        let longer = unit.repeat(MAX_CHUNK_BYTES / unit.len() + 1);
        let Err(EncodeError::Unbroken(estimate)) = tokenizer.encode(&longer, Source::Bare, 9)
        else {
            panic!("a run of {unit:?} was cut");
        };
        let expected = tokens(tokenizer, &text).len() * longer.len() / text.len();
        assert!(estimate.abs_diff(expected) < expected / 50);
    }
}

#[test]
fn an_added_word_or_symbol_in_a_clients_text_is_still_that_token() {
    let tokenizer = changed(json!({}), &[("weir", ""), ("New York", ""), ("™", "")]);
    let text = "a weir™ in New York";
    assert_eq!(as_client(&tokenizer, text).unwrap(), whole(&tokenizer, text, false));
}

#[test]
fn text_that_quoting_cannot_keep_from_a_control_token_is_refused() {
    let tokenizer = changed(json!({"normalizer": {"type": "NFKC"}}), &[("¶", "special")]);
    for (text, token) in [("a＜think＞", "<think>"), ("a¶b", "¶")] {
        let error = as_client(&tokenizer, text).unwrap_err().to_string();
        assert!(error.ends_with(&format!("the control token {token}")), "{error}");
        let own = tokenizer.encode(token, Source::Template, usize::MAX).unwrap();
        assert_eq!(own, [tokenizer.id(token).unwrap()]);
    }
}
