//! Usage is added up from the records, and whatever may be missing from it is said.

use std::{fs, path::Path};

use crate::{
    doctor::Usage,
    telemetry::{
        Window,
        journal::{Folder, Journal},
        record::*,
    },
};

/// A run that began at `start`, and in each of `seconds` served alice one request and bob two.
fn record_run(dir: &Path, budget: u64, start: Millis, seconds: u64) {
    let (run, role) = (start.to_string(), ROUTER.into());
    let process = Process { run, role, records_usage: true, ..Process::default() };
    let mut journal = Journal::new(Folder::within(dir), budget, &process);
    journal.add(&Entry { at: start, event: Event::Start(Box::new(process)) });
    journal.flush(start).unwrap();
    for number in 1..=seconds {
        let key =
            |(name, requests): (&str, _)| (name.into(), Counts { requests, ..Counts::default() });
        let keys = [("alice", 1), ("bob", 2)].map(key).into();
        let at = start + number as Millis * SECOND;
        journal.add(&Entry { at, event: Event::Used(Used { number, keys }) });
        journal.flush(at).unwrap();
    }
}

fn read(dir: &Path, since: Millis, until: Millis, only: Option<&str>) -> Usage {
    let folders = [Folder::within(dir), Folder::within(dir)];
    Usage::read(&folders, None, &Window { since, until, request: None }, only).unwrap()
}

#[test]
fn a_window_adds_up_runs_once_and_says_if_it_begins_before_the_records() {
    let dir = tempfile::tempdir().unwrap();
    record_run(dir.path(), 1 << 20, 10_000, 10);
    record_run(dir.path(), 1 << 20, 30_000, 10);
    let usage = read(dir.path(), 15_500, 32_500, None);
    assert_eq!((usage.keys["alice"].requests, usage.total.requests, usage.gaps.len()), (7, 21, 0));
    let usage = read(dir.path(), 0, 50_000, Some("bob"));
    assert_eq!((usage.keys.len(), usage.total.requests, usage.recorded_since), (1, 40, 10_000));
    assert_eq!(
        usage.gaps,
        ["The records begin at 1970-01-01T00:00:10Z. Nothing earlier is counted."]
    );
}

#[test]
fn records_that_were_damaged_removed_or_never_made_are_reported() {
    let dir = tempfile::tempdir().unwrap();
    record_run(dir.path(), 1 << 20, 10_000, 10);
    let file =
        fs::read_dir(dir.path().join("recorder-v1")).unwrap().next().unwrap().unwrap().path();
    let text = fs::read_to_string(&file).unwrap();
    let damaged = text.replace(r#"used":{"number":3"#, "").replace(r#""number":10"#, "");
    fs::write(&file, damaged).unwrap();
    let usage = read(dir.path(), 10_000, 50_000, None);
    assert_eq!(usage.keys["alice"].requests, 8);
    assert_eq!(usage.gaps, ["router@ has damaged or missing records of usage: 2."]);

    record_run(dir.path(), 20_000, 30_000, 400);
    let usage = read(dir.path(), 30_000, 500_000, None);
    assert!(usage.keys["alice"].requests < 400 && usage.gaps[0].contains("--recorder-size"));

    let released = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/data/state");
    let usage = read(&released, 0, Millis::from(i32::MAX) * SECOND, None);
    assert!(usage.gaps.contains(&"router@sample ran a release that recorded no usage.".into()));
}
