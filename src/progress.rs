//! How far this process's start-up has come. Any code that is slow before readiness reports here,
//! as it would to the log, and the server's watchdog ends a start-up that stops reporting.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Mutex, PoisonError};

static STEPS: AtomicU64 = AtomicU64::new(0);
static PHASE: Mutex<Option<&'static str>> = Mutex::new(None);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Progress {
    /// What is being done, such as "loading the weights". `None` while no watchdog applies.
    pub phase: Option<&'static str>,
    pub steps: u64,
}

/// Starts a phase, which must call [`advance`] every few seconds on a healthy host.
pub fn begin(phase: &'static str) {
    set_phase(Some(phase));
}

/// Starts work that has time limits of its own, such as a download, or that waits for a process
/// which has a watchdog of its own.
pub fn begin_unwatched() {
    set_phase(None);
}

/// Reports that some work has been finished. It is cheap, and any thread may call it.
pub fn advance() {
    STEPS.fetch_add(1, Ordering::Relaxed);
}

pub fn current() -> Progress {
    let phase = *PHASE.lock().unwrap_or_else(PoisonError::into_inner);
    Progress { phase, steps: STEPS.load(Ordering::Relaxed) }
}

fn set_phase(phase: Option<&'static str>) {
    *PHASE.lock().unwrap_or_else(PoisonError::into_inner) = phase;
    advance();
}
