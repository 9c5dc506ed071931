//! The threads that compute grammars' masks, so that a slow grammar holds up no other request.
//!
//! No client can occupy all of them. Masks that were costly last time have threads of their own, at a
//! low priority.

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
    jobs: Mutex<Jobs>,
    has_jobs: Condvar,
    threads_per_client: usize,
}

#[derive(Default)]
struct Jobs {
    waiting: VecDeque<MaskJob>,
    /// The client of each job that is running.
    running: Vec<u64>,
    is_closed: bool,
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
        pool.jobs().waiting.push_back(job);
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
        Arc::new(Self { jobs: Mutex::default(), has_jobs: Condvar::new(), threads_per_client })
    }

    fn jobs(&self) -> MutexGuard<'_, Jobs> {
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
            let running = &mut self.jobs().running;
            let index = running.iter().position(|&other| other == client);
            running.swap_remove(index.expect("the job is running"));
        }
    }

    /// Waits for the oldest job whose client may have another thread.
    fn next_job(&self) -> Option<MaskJob> {
        let mut jobs = self.jobs();
        while !jobs.is_closed {
            let held = |client| jobs.running.iter().filter(|&&other| other == client).count();
            let next = jobs.waiting.iter().position(|j| held(j.client) < self.threads_per_client);
            if let Some(job) = next.and_then(|index| jobs.waiting.remove(index)) {
                jobs.running.push(job.client);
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
