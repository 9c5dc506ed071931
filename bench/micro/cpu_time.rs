//! The CPU time of threads, which other programs' load does not change.

use std::time::Duration;

/// The CPU time that this thread has used.
#[cfg(unix)]
pub fn thread_time() -> Duration {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: the call only writes to `time`, which outlives it.
    unsafe { libc::clock_gettime(libc::CLOCK_THREAD_CPUTIME_ID, &mut time) };
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}

/// Wall time, which bounds the CPU time from above.
#[cfg(not(unix))]
pub fn thread_time() -> Duration {
    std::time::SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}

/// The CPU time of this process's thread of that name, on Linux.
pub fn time_of_thread(name: &str) -> Option<Duration> {
    let read =
        |task: &std::fs::DirEntry, file| std::fs::read_to_string(task.path().join(file)).ok();
    let mut tasks = std::fs::read_dir("/proc/self/task").ok()?.flatten();
    let task = tasks.find(|task| read(task, "comm").is_some_and(|comm| comm.trim() == name))?;
    Some(Duration::from_nanos(read(&task, "schedstat")?.split(' ').next()?.parse().ok()?))
}
