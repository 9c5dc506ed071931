//! Parallel loops: a thread pool for each rank, or plain loops in a browser.

pub use imp::{Threads, map};

#[cfg(not(target_arch = "wasm32"))]
mod imp {
    use rayon::prelude::*;

    use crate::backend::{DeviceError, Result};

    /// A rank blocks in collectives, so it cannot share a pool with the ranks that it waits for.
    pub struct Threads(rayon::ThreadPool);

    impl Threads {
        pub fn new(ranks: u32) -> Result<Self> {
            let cores = std::thread::available_parallelism().map_or(1, usize::from);
            rayon::ThreadPoolBuilder::new()
                .num_threads((cores / ranks as usize).max(1))
                .thread_name(|index| format!("cpu-{index}"))
                .build()
                .map(Self)
                .map_err(|error| DeviceError(format!("cannot start CPU threads: {error}")))
        }

        pub fn count(&self) -> usize {
            self.0.current_num_threads()
        }

        /// Runs `work` inside the pool, where [`map`] finds its threads already awake.
        pub fn enter<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
            self.0.install(work)
        }
    }

    pub fn map<T: Send>(count: usize, item: impl Fn(usize) -> T + Sync) -> Vec<T> {
        let item: &(dyn Fn(usize) -> T + Sync) = &item;
        (0..count).into_par_iter().map(item).collect()
    }
}

#[cfg(target_arch = "wasm32")]
mod imp {
    pub struct Threads;

    impl Threads {
        pub fn new(_ranks: u32) -> crate::backend::Result<Self> {
            Ok(Self)
        }

        pub fn count(&self) -> usize {
            1
        }

        pub fn enter<T>(&self, work: impl FnOnce() -> T) -> T {
            work()
        }
    }

    pub fn map<T>(count: usize, item: impl Fn(usize) -> T) -> Vec<T> {
        (0..count).map(item).collect()
    }
}
