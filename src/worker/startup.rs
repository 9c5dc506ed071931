//! The watchdog of start-up. A start may take hours, so what is limited is the time without progress.

use std::time::Duration;

use anyhow::anyhow;

use crate::{
    progress::{self, Progress},
    setting::Setting,
};

/// Resolves, with the reason, once a phase of start-up has made no progress for `timeout`. Until
/// then it calls `on_progress` about once a second while the start advances.
pub async fn watch(timeout: Duration, on_progress: impl Fn()) -> anyhow::Error {
    let tick = (timeout / 4).clamp(Duration::from_millis(1), Duration::from_secs(1));
    let mut watchdog = Watchdog::default();
    loop {
        tokio::time::sleep(tick).await;
        match watchdog.check(progress::current(), tick, timeout) {
            Verdict::Advancing => on_progress(),
            Verdict::Waiting => {}
            Verdict::Stalled(phase) => {
                let setting = Setting::StartupWatchdogTimeout;
                return anyhow!(
                    "start-up made no progress for {timeout:?} while {phase} ({setting})"
                );
            }
        }
    }
}

#[derive(Debug, PartialEq)]
enum Verdict {
    Advancing,
    Waiting,
    Stalled(&'static str),
}

#[derive(Default)]
struct Watchdog {
    steps: u64,
    /// Counted in ticks, so that time for which the whole process was suspended does not count.
    silence: Duration,
}

impl Watchdog {
    fn check(&mut self, now: Progress, tick: Duration, timeout: Duration) -> Verdict {
        if now.steps != self.steps {
            *self = Self { steps: now.steps, silence: Duration::ZERO };
            return Verdict::Advancing;
        }
        self.silence += tick;
        now.phase.filter(|_| self.silence >= timeout).map_or(Verdict::Waiting, Verdict::Stalled)
    }
}

#[cfg(test)]
mod tests {
    use super::Verdict::{Advancing, Stalled, Waiting};
    use super::*;

    #[test]
    fn a_start_may_take_any_time_while_it_advances_and_ends_when_a_watched_phase_does_not() {
        let (mut watchdog, second) = (Watchdog::default(), Duration::from_secs(1));
        let mut check =
            |phase, steps| watchdog.check(Progress { phase, steps }, second, 3 * second);
        for steps in 1..100 {
            let verdicts = [(); 3].map(|()| check(Some("loading"), steps));
            assert_eq!(verdicts, [Advancing, Waiting, Waiting]);
        }
        assert_eq!(check(Some("loading"), 99), Stalled("loading"));
        assert_eq!(check(None, 100), Advancing);
        assert!((0..100).all(|_| check(None, 100) == Waiting));
    }
}
