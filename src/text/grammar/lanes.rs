//! Bounds how many grammars are made at once, without a cheap one waiting behind costly ones.
//!
//! A grammar's cost is not known beforehand. So a small one is tried first in a lane where it gets
//! little fuel, and only if it fails there does it queue for the lane of the costly ones.

use std::sync::{Condvar, Mutex, PoisonError};

use super::{
    limits::{Fuel, on_deep_stack},
    lock,
};

/// How many run at once in each lane.
const WIDTH: u64 = 2;

/// Each of these is some tens of milliseconds' work.
const QUICK_BYTES: usize = 128 << 10;
const QUICK_FUEL: Fuel = Fuel::new(400_000);

const SLOW_FUEL: Fuel = Fuel::new(10_000_000);

#[derive(Default)]
pub struct Lanes {
    quick: Lane,
    slow: Lane,
}

impl Lanes {
    /// Runs `work`, whose input has `bytes`, once or twice. The outer error is a failure to run it.
    pub fn run<T: Send, E: Send>(
        &self,
        bytes: usize,
        work: impl Fn(Fuel) -> Result<T, E> + Sync,
    ) -> Result<Result<T, E>, String> {
        if bytes <= QUICK_BYTES
            && let Ok(done) = self.quick.run(|| work(QUICK_FUEL))?
        {
            return Ok(Ok(done));
        }
        self.slow.run(|| work(SLOW_FUEL))
    }
}

/// First come, first served.
#[derive(Default)]
struct Lane {
    counts: Mutex<Counts>,
    has_room: Condvar,
}

#[derive(Default)]
struct Counts {
    arrived: u64,
    finished: u64,
}

impl Lane {
    fn run<T: Send>(&self, work: impl FnOnce() -> T + Send) -> Result<T, String> {
        let mut counts = lock(&self.counts);
        let ticket = counts.arrived;
        counts.arrived += 1;
        let turn = self.has_room.wait_while(counts, |counts| ticket >= counts.finished + WIDTH);
        drop(turn.unwrap_or_else(PoisonError::into_inner));
        let result = on_deep_stack(work);
        lock(&self.counts).finished += 1;
        self.has_room.notify_all();
        result
    }
}

#[cfg(test)]
mod tests {
    use std::{
        sync::{
            RwLock,
            atomic::{AtomicU64, Ordering::SeqCst},
        },
        thread,
    };

    use super::*;

    #[test]
    fn few_costly_grammars_run_at_once_and_a_cheap_one_passes_them() {
        const FLOOD: u64 = 12;
        let (lanes, barrier, begun) = (Lanes::default(), RwLock::new(()), AtomicU64::new(0));
        let costly = |mut fuel: Fuel| {
            fuel.spend(QUICK_FUEL.limit as usize + 1);
            fuel.check()?;
            begun.fetch_add(1, SeqCst);
            drop(barrier.read());
            Ok::<_, String>(())
        };
        let (cheap, begun_meanwhile) = thread::scope(|scope| {
            let _closed = barrier.write();
            for _ in 0..FLOOD {
                scope.spawn(|| lanes.run(100, costly).unwrap().unwrap());
            }
            while lock(&lanes.slow.counts).arrived < FLOOD || begun.load(SeqCst) < WIDTH {
                thread::yield_now();
            }
            (lanes.run(100, |fuel| fuel.check()), begun.load(SeqCst))
        });
        assert_eq!((cheap, begun_meanwhile, begun.into_inner()), (Ok(Ok(())), WIDTH, FLOOD));
    }
}
