use proptest::prelude::*;
use serde_json::{Value, json};

use super::*;
use crate::text::fixtures::{flash, tiny, tokens};

/// A Llama-2-style tokenizer, in the older form with a normaliser or the newer with a splitter.
fn sentencepiece(legacy: bool) -> Tokenizer {
    let specials = ["<unk>", "<s>", "</s>"];
    let bytes = (0..=255).map(|byte| format!("<0x{byte:02X}>"));
    let words = ["▁", "a", "b", "c", "d", "▁a", "ab", "▁ab", "▁c"].map(String::from);
    let pieces = specials.map(String::from).into_iter().chain(bytes).chain(words);
    let vocab: serde_json::Map<_, _> = pieces.zip((0..).map(Value::from)).collect();
    let added = specials.iter().enumerate().map(|(id, text)| {
        json!({"id": id, "content": text, "special": true, "normalized": false,
               "single_word": false, "lstrip": false, "rstrip": false})
    });
    let replace = |from, to| json!({"type": "Replace", "pattern": {"String": from}, "content": to});
    let prepend = json!({"type": "Prepend", "prepend": "▁"});
    let sequence = json!({"Sequence": {"id": "A", "type_id": 0}});
    let file = json!({
        "added_tokens": added.collect::<Value>(),
        "normalizer": legacy.then(|| json!({"type": "Sequence", "normalizers": [prepend, replace(" ", "▁")]})),
        "pre_tokenizer": (!legacy).then(|| {
            json!({"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": false})
        }),
        "post_processor": {
            "type": "TemplateProcessing",
            "single": [{"SpecialToken": {"id": "<s>", "type_id": 0}}, sequence],
            "pair": [sequence, {"Sequence": {"id": "B", "type_id": 0}}],
            "special_tokens": {"<s>": {"id": "<s>", "ids": [1], "tokens": ["<s>"]}},
        },
        "decoder": {"type": "Sequence", "decoders": [
            replace("▁", " "), {"type": "ByteFallback"}, {"type": "Fuse"},
            {"type": "Strip", "content": " ", "start": 1, "stop": 0},
        ]},
        "model": {"type": "BPE", "byte_fallback": true, "unk_token": "<unk>", "vocab": vocab,
                  "merges": ["▁ a", "a b", "▁a b", "▁ c"]},
    });
    Tokenizer::from_json(&file.to_string()).unwrap()
}

fn texts(most_pieces: usize) -> impl Strategy<Value = String> {
    let pieces = [
        "ab",
        " ab",
        "cd",
        " ",
        "  ",
        "\n",
        "\n\n",
        ".",
        "12345",
        "é",
        "中",
        "の",
        "，",
        "。",
        "🌊",
        "<s>",
        "</s>",
        "<think>",
        "</think>",
        "｜DSML｜",
        "<｜User｜>",
        "\u{FDD0}",
        "<",
    ];
    let pieces = prop::collection::vec(prop::sample::select(pieces.to_vec()), 0..most_pieces);
    pieces.prop_map(|pieces| pieces.concat())
}

pub fn whole(tokenizer: &Tokenizer, text: &str, framed: bool) -> Vec<u32> {
    tokenizer.inner.encode_fast(text, framed).unwrap().get_ids().to_vec()
}

#[test]
fn chunked_encoding_and_decoding_equal_the_librarys() {
    let (old, new) = (sentencepiece(true), sentencepiece(false));
    proptest!(ProptestConfig::with_cases(64), |(text in texts(40))| {
        for tokenizer in [&old, &new, &tiny().tokenizer] {
            let ids = tokenizer.encode(&text, Source::Framed, usize::MAX).unwrap();
            prop_assert_eq!(&ids, &whole(tokenizer, &text, true));
            for skip in [true, false] {
                prop_assert_eq!(tokenizer.decode(&ids, skip), tokenizer.inner.decode(&ids, skip).unwrap());
            }
        }
    });
}

#[test]
fn a_long_text_is_cut_without_changing_its_tokens() {
    let Some(flash) = flash() else { return };
    let text = [include_str!("mod.rs"), include_str!("tests.rs")].concat();
    let at_gaps = flash.tokenizer.chunks(&text).skip(1).filter(|c| !c.starts_with(['<', '｜']));
    assert!(at_gaps.count() >= 2);
    assert_eq!(tokens(&flash.tokenizer, &text), whole(&flash.tokenizer, &text, false));
}

#[test]
fn no_gap_changes_the_tokens_and_chinese_and_numbers_have_gaps() {
    let Some(flash) = flash() else { return };
    let tokenizer = &flash.tokenizer;
    for text in ["水位上升，", "1.5,20\n"].map(|text| text.repeat(CHUNK_BYTES)) {
        assert!(tokenizer.chunks(&text).all(|chunk| chunk.len() < CHUNK_BYTES + 32));
    }
    proptest!(|(text in texts(12))| {
        for gap in (0..text.len()).filter_map(|start| tokenizer.cuts.first_gap(&tokenizer.inner, &text, start)) {
            let halves = [&text[..gap], &text[gap..]].map(|half| whole(tokenizer, half, false));
            prop_assert_eq!(halves.concat(), whole(tokenizer, &text, false));
        }
    });
}

#[test]
fn a_repeated_prefix_is_not_tokenised_again() {
    let tokenizer = &tiny().tokenizer;
    let prefix: String = (0..3000).map(|n| format!("line {n} of text\n")).collect();
    tokens(tokenizer, &format!("{prefix}one question"));
    let mut fresh_bytes = 0;
    for chunk in tokenizer.chunks(&format!("{prefix}another question")) {
        // Failing instead of encoding counts the misses without filling the cache.
        let missed = tokenizer.cache.extend(&mut Vec::new(), chunk, false, || Err(chunk.len()));
        fresh_bytes += missed.err().unwrap_or(0);
    }
    assert!(fresh_bytes > 0 && fresh_bytes < CHUNK_BYTES + 100 && prefix.len() > 10 * CHUNK_BYTES);
}

#[test]
fn encoding_gives_up_past_its_limit_with_an_estimate() {
    let (tokenizer, text) = (&tiny().tokenizer, "so on and ".repeat(10_000));
    let Err(EncodeError::TooLong(estimate)) = tokenizer.encode(&text, Source::Bare, 100) else {
        panic!("the limit was ignored");
    };
    assert!(estimate.abs_diff(tokens(tokenizer, &text).len()) < estimate / 100);
}

#[test]
fn a_continuation_keeps_the_space_that_a_new_text_drops() {
    let tokenizer = sentencepiece(true);
    for (at_start, expected) in [(true, "ab"), (false, " ab")] {
        let mut text = String::new();
        Decoder::new(at_start, true).push(&tokenizer, tokenizer.id("▁ab").unwrap(), &mut text);
        assert_eq!(text, expected);
    }
}

proptest! {
    #[test]
    fn quoted_text_stays_the_same_text_and_holds_no_control_token(text in texts(20)) {
        let tokenizer = &tiny().tokenizer;
        let ids = tokenizer.encode(&tokenizer.quote(&text), Source::Template, usize::MAX).unwrap();
        prop_assert!(ids.iter().all(|&id| tokenizer.kind(id) == Kind::Text));
        prop_assert_eq!(tokenizer.decode(&ids, false), text);
    }

    #[test]
    fn any_tokens_decode_as_all_their_bytes_at_once_and_without_stalling(
        ids in prop::collection::vec(3u32..400, 0..40),
    ) {
        let tokenizer = &tiny().tokenizer;
        let (mut decoder, mut text, mut bytes) = (Decoder::new(false, false), String::new(), Vec::new());
        for id in ids {
            decoder.push(tokenizer, id, &mut text);
            bytes.extend(tokenizer.bytes(id));
            let all = String::from_utf8_lossy(&bytes);
            prop_assert!(all == text || all.strip_suffix(char::REPLACEMENT_CHARACTER) == Some(&text));
        }
        decoder.flush(&mut text);
        prop_assert_eq!(text, String::from_utf8_lossy(&bytes));
    }
}
