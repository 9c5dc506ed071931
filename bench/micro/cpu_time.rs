//! The CPU time of threads, which other programs' load does not change.

use std::time::Duration;

pub use weir::internals::cpu_time::thread_time;

/// The CPU time of this process's thread of that name, on Linux.
pub fn time_of_thread(name: &str) -> Option<Duration> {
    let read =
        |task: &std::fs::DirEntry, file| std::fs::read_to_string(task.path().join(file)).ok();
    let mut tasks = std::fs::read_dir("/proc/self/task").ok()?.flatten();
    let task = tasks.find(|task| read(task, "comm").is_some_and(|comm| comm.trim() == name))?;
    Some(Duration::from_nanos(read(&task, "schedstat")?.split(' ').next()?.parse().ok()?))
}
