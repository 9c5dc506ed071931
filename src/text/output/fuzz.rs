//! The fuzz target for output: detokenising, reasoning, tool calls and stop strings.

use serde::de::IgnoredAny;

use super::{Malformed, Part, PartKind, Reader, Reading, StopString, parser::Piece};
use crate::{
    fuzz::Target,
    text::{
        CallMarkup, ModelText, THINK,
        fixtures::{dsml, generic, granite, hermes, hermes_call, tiny},
    },
};

/// A byte of settings, a line of stop strings between commas, and the output. However that is cut
/// into tokens, the result is the same, and a whole call's arguments are JSON.
pub const OUTPUT: Target = Target { name: "output", run, samples };

/// The parts, and the stop string that ended them.
pub type Outcome = Result<(Vec<Part>, Option<String>), Malformed>;

fn run(bytes: &[u8]) {
    let Some((&settings, bytes)) = bytes.split_first() else { return };
    let (stops, bytes) = bytes.split_at(bytes.iter().position(|&b| b == b'\n').unwrap_or(0));
    let stops = String::from_utf8_lossy(stops);
    let stops: Vec<_> = stops.split(',').filter(|stop| !stop.is_empty()).take(64).collect();
    let is_set = |bit: u8| settings >> bit & 1 == 1;
    let model =
        [tiny, hermes, granite, generic][usize::from(is_set(0)) + 2 * usize::from(is_set(4))]();
    let reading = Reading {
        markup: model.markup(),
        in_reasoning: is_set(1),
        parses_calls: is_set(2),
        keeps_stop: is_set(3),
        shows_reasoning: is_set(5),
        has_format: is_set(6),
        stops: stops.iter().filter_map(|stop| StopString::new(stop)).collect(),
        ..Reading::default()
    };
    let output = String::from_utf8_lossy(bytes);
    let whole = parse(&output, &reading, || false);
    let mut cuts = fastrand::Rng::with_seed(settings.into());
    assert_eq!(parse(&output, &reading, || cuts.u8(..4) == 0), whole);
    assert_eq!(read_byte_by_byte(bytes, model, &reading), whole);

    let Ok((parts, stop)) = whole else { return };
    for part in &parts {
        if let PartKind::Call { complete: true, .. } = part.kind {
            assert!(serde_json::from_str::<IgnoredAny>(&part.text).is_ok(), "{}", part.text);
        }
    }
    let may_reason = reading.in_reasoning || output.trim_start().starts_with(THINK);
    if !may_reason && !reading.parses_calls {
        let found = stops.iter().filter_map(|s| output.find(s).map(|at| (at + s.len(), at, *s)));
        let (end, start, expected) = found.min().unwrap_or((output.len(), output.len(), ""));
        let answer: String = parts.iter().map(|part| &*part.text).collect();
        assert_eq!(answer, output[..if reading.keeps_stop { end } else { start }]);
        assert_eq!(stop.unwrap_or_default(), expected);
    }
}

fn samples() -> Vec<Vec<u8>> {
    let parameters = [("s", true, "a\"\\</ 🌊"), ("l", false, "[{\"k\": 1}]"), ("n", false, "2")];
    let call = hermes_call("f", r#"{"s": "}\"\u00e9", "o": {"l": [1]}}"#);
    let late_name = r#"{"arguments": {"s": "\ud83c\udf0a]"}, "name": "f"}"#;
    let early_name = r#"{"name":"f","arguments":{"l":[1,{}]}}"#;
    [
        format!("\x06END,ab\nHm 中.</think>So:{}", dsml(&[("f", &parameters), ("g", &[])])),
        format!("\x07END\nHm.</think>So:\n{call}\n{call}"),
        format!("\x05END\n<think>\nHm.\n</think>\n\n{call}"),
        format!("\x14END\nSo <tool_call>:\n<tool_call>[{late_name}, {late_name}] ok"),
        "\x10END\n<think>Hm.</think><response>So </response>.</response>".into(),
        format!("\x15END\n<think><tool_call></think><tool_call>[{early_name}]"),
        format!("\x35END\n<think><tool_call>[</think><tool_call>[{early_name}]"),
        "\x54END\n{\"s\": \"<tool_call>[{\"}".into(),
        "\x00aab,abac,🌊🌊\naaaaba 🌊 ababac".into(),
        "\x0c\n\n,<x\none <\n<x".into(),
    ]
    .map(String::into_bytes)
    .into()
}

/// The control token of the model that `text` begins with, if any.
fn control(text: &[u8], reading: &Reading) -> Option<Piece<'static>> {
    let controls = match reading.markup.calls {
        Some(CallMarkup::Hermes { .. }) => {
            &[Piece::Think, Piece::EndThink, Piece::OpenCall, Piece::CloseCall][..]
        }
        Some(CallMarkup::Granite(_)) => &[],
        Some(CallMarkup::Generic(_)) => &[Piece::Think, Piece::EndThink],
        _ => &[Piece::EndThink, Piece::Dsml],
    };
    controls.iter().copied().find(|piece| text.starts_with(piece.spelling().as_bytes()))
}

/// Parses `output`, cutting its text before each character for which `cuts` says so.
pub fn parse(output: &str, reading: &Reading, mut cuts: impl FnMut() -> bool) -> Outcome {
    // No token is decoded, so any tokenizer will do.
    let mut reader = Reader::new(tiny().tokenizer.clone(), reading);
    let (mut rest, mut text) = (output, String::new());
    while let Some(c) = rest.chars().next() {
        let control = control(rest.as_bytes(), reading);
        if control.is_some() || cuts() {
            reader.push_text(&std::mem::take(&mut text))?;
        }
        match control {
            Some(control) => reader.parser.push(control)?,
            None => text.push(c),
        }
        rest = &rest[control.map_or(c.len_utf8(), |control| control.spelling().len())..];
    }
    reader.push_text(&text)?;
    reader.finish()?;
    Ok((reader.parts().to_vec(), reader.stop_string().map(Into::into)))
}

/// Gives a reader one token for each byte, and checks that its deltas add up to its parts.
fn read_byte_by_byte(mut bytes: &[u8], model: &ModelText, reading: &Reading) -> Outcome {
    let tokenizer = &model.tokenizer;
    let mut byte_tokens = [0; 256];
    for id in 0..tokenizer.vocab() {
        if let [byte] = tokenizer.bytes(id) {
            byte_tokens[usize::from(*byte)] = id;
        }
    }
    let (mut reader, mut streamed) = (Reader::new(tokenizer.clone(), reading), Vec::new());
    let mut take = |reader: &mut Reader| {
        for delta in reader.take_deltas() {
            streamed.extend(delta.opens.then(String::new));
            streamed[delta.part] += &reader.parts()[delta.part].text[delta.bytes];
        }
    };
    while let Some(&byte) = bytes.first() {
        let spelling = control(bytes, reading).map(Piece::spelling);
        let control = spelling.and_then(|spelling| tokenizer.id(spelling));
        reader.push(control.unwrap_or(byte_tokens[usize::from(byte)]))?;
        take(&mut reader);
        bytes = &bytes[spelling.map_or(1, str::len)..];
    }
    reader.finish()?;
    take(&mut reader);
    assert!(streamed.iter().eq(reader.parts().iter().map(|part| &part.text)));
    Ok((reader.parts().to_vec(), reader.stop_string().map(Into::into)))
}

#[test]
fn mutated_output_gives_one_result_however_it_is_cut() {
    OUTPUT.check_mutations(2000);
}
