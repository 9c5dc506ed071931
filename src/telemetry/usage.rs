//! What each API key has used. It is counted by the process that answers the client, and so once.

use std::collections::BTreeMap;

use super::{
    Recorder,
    record::{Counts, Used},
};

/// The most keys that have a label of their own in the metrics. The records name them all.
const MAX_LABELS: usize = 1000;
/// No key can have this name.
const OTHERS: &str = "(others)";
/// Keeps a record well within the longest that is read.
const KEYS_PER_RECORD: usize = 500;

#[derive(Default)]
pub(super) struct Ledger {
    /// Since the start, by label.
    pub totals: BTreeMap<String, Counts>,
    unwritten: BTreeMap<String, Counts>,
    records_written: u64,
}

impl Recorder {
    pub fn used(&self, key_name: &str, counts: Counts) {
        let mut ledger = self.ledger();
        let has_label = ledger.totals.len() < MAX_LABELS || ledger.totals.contains_key(key_name);
        add(&mut ledger.totals, if has_label { key_name } else { OTHERS }, counts);
        if counts != Counts::default() {
            add(&mut ledger.unwritten, key_name, counts);
        }
    }
}

impl Ledger {
    /// What has been used since the last call. Unlike a queue of events, no burst can overflow it.
    pub fn take_records(&mut self) -> Vec<Used> {
        let keys = Vec::from_iter(std::mem::take(&mut self.unwritten));
        let record = |keys: &[(String, Counts)]| {
            self.records_written += 1;
            Used { number: self.records_written, keys: keys.iter().cloned().collect() }
        };
        keys.chunks(KEYS_PER_RECORD).map(record).collect()
    }
}

/// It is called for each token, so it allocates only for a new name.
fn add(sums: &mut BTreeMap<String, Counts>, name: &str, counts: Counts) {
    match sums.get_mut(name) {
        Some(sum) => *sum += counts,
        None => _ = sums.insert(name.into(), counts),
    }
}

#[test]
fn labels_are_bounded_and_the_records_still_name_every_key() {
    let (recorder, one) = (Recorder::unrecorded(), Counts { requests: 1, ..Counts::default() });
    (0..MAX_LABELS + 7).for_each(|number| recorder.used(&format!("key-{number}"), one));
    recorder.used("key-0", one);
    let mut ledger = recorder.ledger();
    let requests = |label: &str| ledger.totals[label].requests;
    assert_eq!((ledger.totals.len(), requests("key-0"), requests(OTHERS)), (MAX_LABELS + 1, 2, 7));
    let records = ledger.take_records();
    let sizes: Vec<_> = records.iter().map(|record| (record.number, record.keys.len())).collect();
    assert_eq!(sizes, [(1, 500), (2, 500), (3, 7)]);
    assert!(ledger.take_records().is_empty());
}
