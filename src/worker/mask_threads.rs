//! The threads that compute grammars' masks, so that a slow grammar holds up no other request.
//!
//! Clients take turns, and none can occupy all of the usual threads. A sequence whose last masks were
//! costly uses other threads, which run at a low priority.

use std::{
    collections::VecDeque,
    io,
    sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError},
    thread,
};

use futures_channel::mpsc::UnboundedSender;

use super::driver::Command;
use crate::{cpu_time::thread_time, scheduler::MaskJob};

/// llguidance recurses over a pattern's structure. Only what is used is backed by memory.
const STACK_BYTES: usize = 64 << 20;

pub struct MaskThreads {
    usual: Arc<Pool>,
    costly: Arc<Pool>,
}

struct Pool {
    jobs: Mutex<Jobs<MaskJob>>,
    has_jobs: Condvar,
}

struct Jobs<T> {
    /// The clients that have jobs waiting, with the one whose turn is next first.
    waiting: VecDeque<(u64, VecDeque<T>)>,
    /// The client of each job that is running.
    running: Vec<u64>,
    threads_per_client: usize,
    is_closed: bool,
}

impl<T> Jobs<T> {
    fn new(threads_per_client: usize) -> Self {
        Self { waiting: VecDeque::new(), running: Vec::new(), threads_per_client, is_closed: false }
    }

    fn push(&mut self, client: u64, job: T) {
        match self.waiting.iter_mut().find(|(other, _)| *other == client) {
            Some((_, jobs)) => jobs.push_back(job),
            None => self.waiting.push_back((client, [job].into())),
        }
    }

    /// Starts the oldest job of the next client that may have another thread.
    fn start(&mut self) -> Option<T> {
        let held = |client| self.running.iter().filter(|&&other| other == client).count();
        let next = self.waiting.iter().position(|&(c, _)| held(c) < self.threads_per_client)?;
        let (client, mut jobs) = self.waiting.remove(next)?;
        let job = jobs.pop_front();
        if !jobs.is_empty() {
            self.waiting.push_back((client, jobs));
        }
        self.running.push(client);
        job
    }

    fn finish(&mut self, client: u64) {
        let index = self.running.iter().position(|&other| other == client);
        self.running.swap_remove(index.expect("the client has a job running"));
    }
}

impl MaskThreads {
    pub fn start(results: &UnboundedSender<Command>) -> io::Result<Self> {
        let threads = (thread::available_parallelism().map_or(1, usize::from) / 2).clamp(2, 16);
        let quarter = threads.div_ceil(4);
        let (usual, costly) = (Pool::new(threads - quarter), Pool::new(quarter));
        let started = Self { usual, costly };
        for is_costly in (0..threads + quarter).map(|index| index >= threads) {
            let (pool, results) = (started.pool(is_costly).clone(), results.clone());
            let builder = thread::Builder::new().name("weir-masks".into()).stack_size(STACK_BYTES);
            builder.spawn(move || {
                if is_costly {
                    lower_priority();
                }
                pool.work(&results);
            })?;
        }
        Ok(started)
    }

    fn pool(&self, is_costly: bool) -> &Arc<Pool> {
        if is_costly { &self.costly } else { &self.usual }
    }

    /// The result comes as a [`Command::Masks`], unless the job's sequence has gone by then.
    pub fn submit(&self, job: MaskJob) {
        let pool = self.pool(job.is_costly);
        pool.jobs().push(job.client, job);
        pool.has_jobs.notify_one();
    }
}

impl Drop for MaskThreads {
    fn drop(&mut self) {
        for pool in [&self.usual, &self.costly] {
            pool.jobs().is_closed = true;
            pool.has_jobs.notify_all();
        }
    }
}

impl Pool {
    fn new(threads_per_client: usize) -> Arc<Self> {
        Arc::new(Self { jobs: Mutex::new(Jobs::new(threads_per_client)), has_jobs: Condvar::new() })
    }

    fn jobs(&self) -> MutexGuard<'_, Jobs<MaskJob>> {
        self.jobs.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn work(&self, results: &UnboundedSender<Command>) {
        while let Some(job) = self.next_job() {
            let (client, before) = (job.client, thread_time());
            if job.is_wanted() {
                let result = job.run();
                _ = results
                    .unbounded_send(Command::Masks(result, thread_time().saturating_sub(before)));
            }
            self.jobs().finish(client);
        }
    }

    /// Waits for a job, or for the pool to close.
    fn next_job(&self) -> Option<MaskJob> {
        let mut jobs = self.jobs();
        while !jobs.is_closed {
            if let Some(job) = jobs.start() {
                if !jobs.waiting.is_empty() {
                    self.has_jobs.notify_one();
                }
                return Some(job);
            }
            jobs = self.has_jobs.wait(jobs).unwrap_or_else(PoisonError::into_inner);
        }
        None
    }
}

/// Only Linux gives each thread a nice value of its own.
fn lower_priority() {
    // SAFETY: the call takes no pointer, and a failure leaves the priority as it was.
    #[cfg(target_os = "linux")]
    unsafe {
        libc::nice(15);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn clients_take_turns_and_none_has_more_than_its_threads() {
        let mut jobs = Jobs::new(2);
        for (client, job) in [(1, 'a'), (1, 'b'), (1, 'c'), (2, 'x'), (2, 'y')] {
            jobs.push(client, job);
        }
        assert_eq!(std::iter::from_fn(|| jobs.start()).collect::<String>(), "axby");
        jobs.finish(1);
        assert_eq!((jobs.start(), jobs.start()), (Some('c'), None));
    }
}
