//! The recorder's thread: it takes a sample each second, and does all that may be slow. It needs
//! nothing from the scheduler's thread, so it goes on recording when that hangs.

use std::{
    io,
    sync::{
        Weak,
        mpsc::{Receiver, RecvTimeoutError, SyncSender},
    },
    thread,
    time::Duration,
};

use super::{
    Recorder,
    journal::Journal,
    live::MAX_SECONDS,
    log::Pulse,
    record::{self, Ended, Entry, Event, Millis},
    reuse::Reuse,
};
use crate::scheduler::prefix_cache::PageKey;
use crate::setting::Setting;

const SAMPLE_EVERY: Duration = Duration::from_secs(1);
/// After a write, records gather for this long, so that a busy server makes few system calls. It is
/// also the most that `kill -9` can cost.
const GATHERING: Duration = Duration::from_millis(10);
const MAX_BATCH: usize = 1024;

pub enum Message {
    Note(Entry),
    /// With the keys of its pages.
    Ended(Millis, Box<Ended>, Vec<PageKey>),
    /// A marker that is dropped once every earlier message has been written.
    Flush(SyncSender<()>),
}

struct Writer {
    journal: Option<Journal>,
    is_failing: bool,
    reuse: Option<Reuse>,
    pulse: Pulse,
    flushes: Vec<SyncSender<()>>,
    sample_due: Duration,
}

/// Runs until the recorder has been dropped.
pub fn spawn(
    recorder: Weak<Recorder>,
    inbox: Receiver<Message>,
    journal: Option<Journal>,
) -> io::Result<()> {
    let mut writer = Writer {
        journal,
        is_failing: false,
        reuse: None,
        pulse: Pulse::default(),
        flushes: Vec::new(),
        sample_due: SAMPLE_EVERY,
    };
    let run = move || {
        let mut timeout = Duration::ZERO;
        loop {
            let first = inbox.recv_timeout(timeout);
            let Some(recorder) = recorder.upgrade() else { return };
            let was_quiet = matches!(first, Err(RecvTimeoutError::Timeout));
            let batch: Vec<_> = first.into_iter().chain(inbox.try_iter().take(MAX_BATCH)).collect();
            let is_behind = batch.len() > MAX_BATCH;
            batch.into_iter().for_each(|message| writer.take(&recorder, message));
            if recorder.uptime() >= writer.sample_due {
                writer.sample(&recorder);
            }
            writer.write();
            if !was_quiet && !is_behind {
                thread::sleep(GATHERING);
            }
            timeout = writer.sample_due.saturating_sub(recorder.uptime());
        }
    };
    thread::Builder::new().name("weir-recorder".into()).spawn(run).map(drop)
}

impl Writer {
    fn take(&mut self, recorder: &Recorder, message: Message) {
        match message {
            Message::Note(entry) => self.add(&entry),
            Message::Ended(at, mut ended, keys) if self.journal.is_some() => {
                if !keys.is_empty() {
                    let reuse = self.reuse.get_or_insert_with(|| {
                        let state = recorder.state();
                        let host_bytes = state.meter.state.load.host_capacity_bytes;
                        Reuse::new(state.capacity.clone(), host_bytes)
                    });
                    reuse.visit(at, &mut ended.request, &keys);
                }
                self.add(&Entry { at, event: Event::Ended(ended) });
            }
            Message::Ended(..) => {}
            Message::Flush(done) => {
                self.add_usage(recorder);
                self.flushes.push(done);
            }
        }
    }

    fn add_usage(&mut self, recorder: &Recorder) {
        let records = recorder.ledger().take_records();
        for used in records {
            self.add(&Entry { at: record::now(), event: Event::Used(used) });
        }
    }

    fn add(&mut self, entry: &Entry) {
        self.journal.iter_mut().for_each(|journal| journal.add(entry));
    }

    fn sample(&mut self, recorder: &Recorder) {
        let (resident_bytes, at) = (resident_bytes(), record::now());
        let mut state = recorder.state();
        state.meter.state.resident_bytes = resident_bytes;
        let (sample, steps) = state.meter.sample(recorder.uptime());
        if state.recent.len() == MAX_SECONDS {
            state.recent.pop_front();
        }
        state.recent.push_back((at, sample.clone()));
        let bursts = std::mem::take(&mut state.bursts);
        drop(state);
        self.sample_due = recorder.uptime() + SAMPLE_EVERY;
        recorder.metrics.sampled(&sample, &steps);
        bursts.summarise();
        self.pulse.heartbeat(&sample);
        self.add(&Entry { at, event: Event::Sample(Box::new(sample)) });
        self.add_usage(recorder);
    }

    fn write(&mut self) {
        let written = self.journal.as_mut().map_or(Ok(()), |journal| journal.flush(record::now()));
        match &written {
            Err(error) if !self.is_failing => {
                tracing::warn!(
                    "the flight recorder cannot write to {}: {error}",
                    Setting::StateDir
                );
            }
            Ok(()) if self.is_failing => tracing::info!("the flight recorder is writing again"),
            _ => {}
        }
        self.is_failing = written.is_err();
        self.flushes.clear();
    }
}

/// 0 where the system does not say.
fn resident_bytes() -> u64 {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let line = status.lines().find_map(|line| line.strip_prefix("VmRSS:"));
    line.and_then(|line| line.split_whitespace().next()?.parse::<u64>().ok()).unwrap_or(0) << 10
}
