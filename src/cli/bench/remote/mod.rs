//! Benchmarks of any server with OpenAI's API. They need no tokenizer and no model of their own.

pub mod load;
pub mod needle;
pub mod parity;
mod prose;
mod target;

use std::{
    sync::atomic::{AtomicUsize, Ordering},
    thread,
};

use anyhow::Context;

/// The results of `task(0)` to `task(count - 1)`, which start in that order on up to `threads`.
fn in_parallel<T: Send>(
    count: usize,
    threads: u32,
    task: impl Fn(usize) -> T + Sync,
) -> anyhow::Result<Vec<T>> {
    let next = AtomicUsize::new(0);
    let work = || {
        let indices = std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed));
        indices.take_while(|&at| at < count).map(|at| (at, task(at))).collect::<Vec<_>>()
    };
    thread::scope(|scope| {
        let spawn = |_| thread::Builder::new().spawn_scoped(scope, work);
        let workers = (0..count.min(threads as usize)).map(spawn).collect::<Result<Vec<_>, _>>();
        let workers = workers
            .inspect_err(|_| next.store(count, Ordering::Relaxed))
            .context("cannot start a thread for each request: lower --concurrency")?;
        let finish = |worker: thread::ScopedJoinHandle<_>| worker.join().expect("a task panicked");
        let mut results: Vec<(usize, T)> = workers.into_iter().flat_map(finish).collect();
        results.sort_by_key(|&(at, _)| at);
        Ok(results.into_iter().map(|(_, result)| result).collect())
    })
}

/// `None` if there are no values.
fn mean(values: impl IntoIterator<Item = f64>) -> Option<f64> {
    let (sum, count) = values.into_iter().fold((0.0, 0.0), |(sum, n), x| (sum + x, n + 1.0));
    (count > 0.0).then(|| sum / count)
}
