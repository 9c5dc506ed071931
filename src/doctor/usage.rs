//! Adds up the records of usage by key, and says where the sums may be short.

use std::{
    collections::{BTreeMap, BTreeSet},
    io,
};

use serde::{Deserialize, Serialize};

use super::words::time;
use crate::{
    setting::Setting,
    telemetry::{
        JSON_VERSION, Window,
        journal::{Folder, Part},
        record::{self, Counts, Entry, Event, Millis, SECOND},
    },
};

/// A process that runs writes a sample each second.
const DEAD_AFTER: Millis = 10 * SECOND;

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Usage {
    pub version: u32,
    pub since: Millis,
    pub until: Millis,
    /// How far back the records are whole.
    pub recorded_since: Millis,
    /// The processes whose clients are counted.
    pub servers: BTreeSet<String>,
    pub keys: BTreeMap<String, Counts>,
    pub total: Counts,
    /// A sentence for each reason why the counts may be too low.
    pub gaps: Vec<String>,
}

impl Usage {
    /// From the records of `instance`, or of all, and for the key `only`, or for all. Blocks.
    pub fn read(
        folders: &[Folder],
        instance: Option<&str>,
        window: &Window,
        only: Option<&str>,
    ) -> io::Result<Self> {
        let (mut parts, mut pruned_until) = (Vec::new(), None);
        for folder in folders {
            parts.extend(folder.parts()?);
            pruned_until = pruned_until.max(folder.pruned_until()?);
        }
        parts.retain(|part| instance.is_none_or(|instance| part.is_of_instance(instance)));
        let first_at = parts.iter().map(|part| part.first_at).min().unwrap_or_else(record::now);
        let Window { since, until, .. } = *window;
        let recorded_since = first_at.max(pruned_until.unwrap_or(0));
        let mut usage =
            Self { version: JSON_VERSION, since, until, recorded_since, ..Self::default() };
        if since < recorded_since {
            let begin = time(recorded_since);
            usage.gaps.push(match pruned_until {
                Some(_) => format!(
                    "Usage before {begin} is missing: older records were removed to keep within {}.",
                    Setting::RecorderSize
                ),
                None => format!("The records begin at {begin}. Nothing earlier is counted."),
            });
        }
        // By run and then by time, and once even if two folders hold the same file.
        let mut runs = BTreeMap::<_, BTreeMap<_, _>>::new();
        for part in parts.iter().filter(|part| part.reaches(window)) {
            runs.entry(&part.run).or_default().insert(part.first_at, part);
        }
        for parts in runs.into_values() {
            usage.add_run(&Vec::from_iter(parts.into_values()), only)?;
        }
        Ok(usage)
    }

    fn add_run(&mut self, parts: &[&Part], only: Option<&str>) -> io::Result<()> {
        let start = parts.iter().find_map(|part| part.start());
        // The workers of `weir up` have no clients, and two thirds of the records.
        if start.as_ref().is_some_and(|(_, process)| process.is_supervised()) {
            return Ok(());
        }
        let name = start.as_ref().map_or("A server".into(), |(_, process)| process.name());
        let last_at = parts.last().map_or(0, |part| part.modified_at);
        if parts[0].first_at > self.until || last_at + SECOND < self.since {
            return Ok(());
        }
        if start.as_ref().is_some_and(|(_, process)| !process.records_usage) {
            self.gaps.push(format!("{name} ran a release that recorded no usage."));
            return Ok(());
        }
        // The number and the time of the last record, if it is known.
        let mut last = start.map(|(at, _)| (0, at)).filter(|&(_, at)| at >= self.since);
        let (mut lost, mut damaged, mut has_stopped) = (0, 0, false);
        for part in parts {
            for entry in part.entries_of(&["used", "stop"])? {
                let Some(Entry { at, event }) = entry else {
                    damaged += 1;
                    continue;
                };
                let Event::Used(used) = event else {
                    has_stopped = true;
                    continue;
                };
                let missing =
                    last.map_or(damaged, |(number, _)| used.number.saturating_sub(number + 1));
                if at >= self.since && last.is_none_or(|(_, at)| at <= self.until) {
                    lost += missing;
                }
                (last, damaged) = (Some((used.number, at)), 0);
                if (self.since..=self.until).contains(&at) {
                    self.servers.insert(name.clone());
                    self.add(used.keys, only);
                }
            }
        }
        if lost + damaged > 0 {
            let count = lost + damaged;
            self.gaps.push(format!("{name} has damaged or missing records of usage: {count}."));
        }
        if !has_stopped && last_at <= self.until && last_at + DEAD_AFTER < record::now() {
            let end = time(last_at);
            self.gaps.push(format!("{name} fell silent at {end}. Its last second may be missing."));
        }
        Ok(())
    }

    fn add(&mut self, keys: BTreeMap<String, Counts>, only: Option<&str>) {
        for (key, counts) in keys.into_iter().filter(|(key, _)| only.is_none_or(|only| only == key))
        {
            *self.keys.entry(key).or_default() += counts;
            self.total += counts;
        }
    }
}
