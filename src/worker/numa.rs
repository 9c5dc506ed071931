//! Keeping a worker on the NUMA node of its GPUs.
//!
//! Only the threads are bound. Linux takes a page from the node of the thread that first writes it,
//! and from another when that node is full, which is what a large host cache needs.

use std::collections::BTreeSet;
use std::path::Path;
use std::{fs, io};

/// Where Linux describes the machine.
pub const SYSFS: &str = "/sys";

type Cpus = BTreeSet<usize>;

/// The node of a PCI device, if the machine has nodes.
pub fn node_of(sysfs: &Path, bus_id: &str) -> Option<u32> {
    let path = sysfs.join("bus/pci/devices").join(bus_id).join("numa_node");
    fs::read_to_string(path).ok()?.trim().parse().ok()
}

/// Runs `open` with every thread, and so every later one, on the nodes of these GPUs. The threads
/// stay there if it succeeds.
pub fn open_near<T, E>(bus_ids: &[String], open: impl FnOnce() -> Result<T, E>) -> Result<T, E> {
    let allowed = allowed_cpus().unwrap_or_default();
    let Some((nodes, near)) = nearest(Path::new(SYSFS), bus_ids, &allowed) else { return open() };
    if nodes.len() > 1 {
        tracing::warn!("the GPUs are on NUMA nodes {nodes:?}, which slows every all-reduce");
    }
    match bind_threads(&near) {
        Ok(()) => tracing::info!("running on {} CPUs of NUMA node {nodes:?}", near.len()),
        Err(error) => tracing::warn!("cannot stay on NUMA node {nodes:?}: {error}"),
    }
    open().inspect_err(|_| drop(bind_threads(&allowed)))
}

/// The GPUs' nodes, and those of the `allowed` CPUs that are on them, unless there are none.
fn nearest(sysfs: &Path, bus_ids: &[String], allowed: &Cpus) -> Option<(Vec<u32>, Cpus)> {
    let nodes: BTreeSet<_> = bus_ids.iter().map(|id| node_of(sysfs, id)).collect::<Option<_>>()?;
    let mut near = Cpus::new();
    for node in &nodes {
        let path = sysfs.join(format!("devices/system/node/node{node}/cpulist"));
        near.extend(parse_list(&fs::read_to_string(path).ok()?)?.intersection(allowed));
    }
    (!near.is_empty()).then(|| (nodes.into_iter().collect(), near))
}

/// Reads the kernel's notation, such as `0-15,32-47`.
fn parse_list(list: &str) -> Option<Cpus> {
    let mut cpus = Cpus::new();
    for run in list.trim().split_terminator(',') {
        let (first, last) = run.split_once('-').unwrap_or((run, run));
        cpus.extend(first.parse::<usize>().ok()?..=last.parse().ok()?);
    }
    Some(cpus)
}

/// What a container or `taskset` has left to this thread.
fn allowed_cpus() -> Option<Cpus> {
    let status = fs::read_to_string("/proc/thread-self/status").ok()?;
    parse_list(status.lines().find_map(|line| line.strip_prefix("Cpus_allowed_list:"))?)
}

fn bind_threads(cpus: &Cpus) -> io::Result<()> {
    for task in fs::read_dir("/proc/self/task")? {
        let (task, name) = task.map(|task| (task.path(), task.file_name()))?;
        let thread = name.to_string_lossy().parse().map_err(io::Error::other)?;
        // A thread may have ended since it was listed.
        bind_thread(thread, cpus)
            .or_else(|error| if task.exists() { Err(error) } else { Ok(()) })?;
    }
    Ok(())
}

/// Thread 0 is the caller.
#[cfg(target_os = "linux")]
fn bind_thread(thread: i32, cpus: &Cpus) -> io::Result<()> {
    let words = cpus.last().map_or(0, |last| last / 64 + 1);
    let mut mask = vec![0u64; words.max(size_of::<libc::cpu_set_t>() / 8)];
    cpus.iter().for_each(|cpu| mask[cpu / 64] |= 1 << (cpu % 64));
    // SAFETY: the kernel reads just the given number of bytes, which the mask has.
    match unsafe { libc::sched_setaffinity(thread, 8 * mask.len(), mask.as_ptr().cast()) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

#[cfg(not(target_os = "linux"))]
fn bind_thread(_: i32, _: &Cpus) -> io::Result<()> {
    Err(io::ErrorKind::Unsupported.into())
}

#[cfg(test)]
pub mod tests {
    use super::*;

    /// A fake `/sys` with these files.
    pub fn sysfs(files: &[(&str, &[u8])]) -> tempfile::TempDir {
        let root = tempfile::tempdir().unwrap();
        for (path, contents) in files {
            let path = root.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, contents).unwrap();
        }
        root
    }

    #[test]
    fn a_worker_gets_the_allowed_cpus_of_its_gpus_nodes() {
        let root = sysfs(&[
            ("bus/pci/devices/a/numa_node", b"0\n"),
            ("bus/pci/devices/b/numa_node", b"1\n"),
            ("bus/pci/devices/nowhere/numa_node", b"-1\n"),
            ("devices/system/node/node0/cpulist", b"0-1,4\n"),
            ("devices/system/node/node1/cpulist", b"2-3,5-7\n"),
        ]);
        let near = |gpus: &[&str], allowed| {
            let gpus: Vec<_> = gpus.iter().map(|&gpu| gpu.into()).collect();
            let (nodes, cpus) = nearest(root.path(), &gpus, &parse_list(allowed).unwrap())?;
            Some((nodes, Vec::from_iter(cpus)))
        };
        assert_eq!(near(&["b", "b"], "0-6"), Some((vec![1], vec![2, 3, 5, 6])));
        assert_eq!(near(&["a", "b"], "1-2"), Some((vec![0, 1], vec![1, 2])));
        assert_eq!(near(&["a"], "2-3"), None);
        assert_eq!(near(&["a", "nowhere"], "0-7"), None);
    }

    #[test]
    #[cfg(target_os = "linux")]
    fn threads_that_start_later_stay_on_the_bound_cpus() {
        let last = Cpus::from([*allowed_cpus().unwrap().last().unwrap()]);
        let bound = || {
            bind_thread(0, &last).unwrap();
            std::thread::spawn(allowed_cpus).join().unwrap()
        };
        assert_eq!(std::thread::scope(|scope| scope.spawn(bound).join().unwrap()).unwrap(), last);
    }
}
