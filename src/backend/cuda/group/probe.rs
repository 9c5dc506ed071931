//! Checks and times each all-reduce method at start-up, with the kernels and graphs that serving
//! uses.
//!
//! A driver may report peer access on a host that loses the writes, and the size at which NCCL
//! becomes the faster differs from host to host. So both are measured by running all-reduces.

use std::fmt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use pollster::block_on;
use serde::{Deserialize, Serialize};

use super::{Mailboxes, Method, MethodsBySize, Parts, Peers};
use crate::backend::cuda::inputs::{bare_batch, upload};
use crate::backend::cuda::nccl::update_advice;
use crate::backend::cuda::rank::Rank;
use crate::backend::{AllReduceMode, Backend, DeviceError, ProgramId, Queue, Result, read_all};
use crate::ops::{AllReduce, Dtype, Op, Tensor};

/// The width of a message's rows, which is DeepSeek-V4-Flash's.
const WIDTH: u32 = 4096;
const ROW_BYTES: u64 = 2 * WIDTH as u64;
/// The all-reduces in one program.
const ALL_REDUCES: u32 = 8;
/// A message of 2 MiB. NCCL has another protocol for large ones, which is the one that fails on
/// sm_120 if it was built with a toolkit older than the GPU.
const LARGE_ROWS: u32 = 256;
/// How long a measurement should take, for the host's own delays not to matter.
const SAMPLE: Duration = Duration::from_millis(5);
/// In polls: about two seconds while probing, and half a minute while serving.
const PROBING_TIMEOUT: u32 = 1 << 21;
const SERVING_TIMEOUT: u32 = 1 << 25;
/// The largest message for the one-shot method when nothing is measured.
const USUAL_ONE_SHOT_BYTES: u64 = 32 << 10;

/// NCCL's time does not rise evenly: from one size to the next it has been reported to grow 4.6
/// times and then to fall. Only a larger lead than this means that it wins at all larger sizes.
const DECISIVE_LEAD: u32 = 8;

/// Whether GPUs can write into each other's memory.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub enum PeerAccess {
    Works,
    /// The driver allows the writes, but they are lost or wrong.
    Broken(String),
    /// They could not be tried.
    Unavailable(String),
}

/// What start-up found.
pub struct Survey {
    /// Which messages go from GPU to GPU, or why none does.
    pub direct: Result<MethodsBySize>,
    /// By rising size, up to the first at which NCCL leads decisively.
    pub timings: Vec<Timing>,
}

impl fmt::Display for Survey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.direct {
            Ok(methods) => {
                let is_direct = |&size: &u64| methods.method(size) != Method::Nccl;
                let Some(largest) = MethodsBySize::SIZES.into_iter().rfind(is_direct) else {
                    return write!(f, "every all-reduce uses NCCL, which is the faster here");
                };
                write!(f, "all-reduces of up to {} KiB go from GPU to GPU", largest >> 10)?;
                let mut others =
                    MethodsBySize::SIZES.into_iter().filter(|s| *s < largest && !is_direct(s));
                others.try_for_each(|size| write!(f, ", but not those of {} KiB", size >> 10))
            }
            Err(error) => write!(f, "every all-reduce uses NCCL, because {error}"),
        }
    }
}

/// The time of one all-reduce of this size, by each method that was tried.
pub struct Timing {
    pub bytes: u64,
    pub times: Vec<(Method, Duration)>,
}

impl Timing {
    fn fastest(&self) -> Method {
        self.times.iter().min_by_key(|(_, time)| time).map_or(Method::Nccl, |&(method, _)| method)
    }

    /// Whether larger sizes need not be timed.
    pub(super) fn is_decisive(&self) -> bool {
        let Some(&(_, nccl)) = self.times.iter().find(|(method, _)| *method == Method::Nccl) else {
            return self.times.is_empty();
        };
        self.times
            .iter()
            .all(|&(method, time)| method == Method::Nccl || time > DECISIVE_LEAD * nccl)
    }
}

/// Has every rank write to every other, in both of its mailbox's slots. `peers` is given a rank,
/// and the timeout and methods for it.
pub fn peer_access(
    ranks: &mut [Rank],
    peers: impl Fn(u32, u32, MethodsBySize) -> Peers,
) -> PeerAccess {
    for (rank, index) in ranks.iter_mut().zip(0..) {
        rank.use_peers(Some(peers(index, PROBING_TIMEOUT, MethodsBySize::all(Method::OneShot))));
    }
    checked_programs(ranks, 4, 2)
        .map_or_else(|why| PeerAccess::Broken(why.0), |_| PeerAccess::Works)
}

/// Tries the methods, and leaves each rank set to use the best.
pub fn choose(
    parts: &Parts,
    ranks: &mut [Rank],
    mut mailboxes: Result<Arc<Mailboxes>>,
) -> Result<Survey> {
    // Ranks that share a GPU also share its room for blocks.
    let sharing = if parts.shares_one_gpu() { ranks.len() as u32 } else { 1 };
    let max_bytes = Peers::max_bytes(parts.target.processors / sharing);
    let mut timings = Vec::new();
    for bytes in MethodsBySize::SIZES {
        let (rows, mut timing) = ((bytes / ROW_BYTES) as u32, Timing { bytes, times: Vec::new() });
        if let Ok(working) = mailboxes.clone() {
            match time_direct(ranks, &working, rows) {
                Ok(times) => timing.times = times,
                Err(error) => mailboxes = Err(error),
            }
        }
        if !parts.shares_one_gpu() {
            timing.times.push((Method::Nccl, trial(ranks, rows, |_| None)?));
        }
        let last = timing.is_decisive() || 2 * bytes > max_bytes;
        timings.push(timing);
        if last || parts.all_reduce == AllReduceMode::Peer {
            break;
        }
    }

    if !parts.shares_one_gpu() {
        check_large(ranks).map_err(|error| {
            let advice = update_advice(parts.driver_version);
            DeviceError(format!("NCCL cannot run a large all-reduce: {error}; {advice}"))
        })?;
    }

    let methods = match parts.all_reduce {
        AllReduceMode::Peer => MethodsBySize::by_size(|bytes| match bytes {
            _ if bytes > max_bytes => Method::Nccl,
            ..=USUAL_ONE_SHOT_BYTES => Method::OneShot,
            _ => Method::TwoShot,
        }),
        AllReduceMode::Auto | AllReduceMode::Nccl => fastest_methods(&timings),
    };
    for (rank, index) in ranks.iter_mut().zip(0..) {
        rank.use_peers(mailboxes.as_ref().ok().map(|m| m.peers(index, SERVING_TIMEOUT, methods)));
    }
    Ok(Survey { direct: mailboxes.map(|_| methods), timings })
}

/// Each size takes the method that was the fastest at it.
pub(super) fn fastest_methods(timings: &[Timing]) -> MethodsBySize {
    MethodsBySize::by_size(|bytes| {
        timings.iter().find(|timing| timing.bytes == bytes).map_or(Method::Nccl, Timing::fastest)
    })
}

fn time_direct(
    ranks: &mut [Rank],
    mailboxes: &Mailboxes,
    rows: u32,
) -> Result<Vec<(Method, Duration)>> {
    let time = |method| {
        let peers = |rank| Some(mailboxes.peers(rank, PROBING_TIMEOUT, MethodsBySize::all(method)));
        Ok((method, trial(ranks, rows, peers)?))
    };
    let times = [Method::OneShot, Method::TwoShot].into_iter().map(time).collect();
    mailboxes.reset_alarm();
    times
}

/// Checks and times all-reduces of `rows` rows. It leaves the ranks idle and empty, whatever
/// happens.
pub(super) fn trial(
    ranks: &mut [Rank],
    rows: u32,
    peers: impl Fn(u32) -> Option<Peers>,
) -> Result<Duration> {
    ranks.iter_mut().zip(0..).for_each(|(rank, index)| rank.use_peers(peers(index)));
    let time = check_and_time(ranks, rows);
    on_each(ranks, |rank, _| rank.clear())?;
    time
}

fn check_large(ranks: &mut [Rank]) -> Result<()> {
    ranks.iter_mut().for_each(|rank| rank.use_peers(None));
    checked_programs(ranks, LARGE_ROWS, 1)?;
    on_each(ranks, |rank, _| rank.clear()).map(drop)
}

/// Each rank's program of `count` all-reduces, which has run once and given the right results.
fn checked_programs(ranks: &mut [Rank], rows: u32, count: u32) -> Result<Vec<ProgramId>> {
    // Preparing may wait for the whole GPU, so no rank runs until all have prepared.
    let prepared = on_each(ranks, |rank, index| prepare(rank, index, rows, count))?;
    let size = ranks.len() as u32;
    on_each(ranks, |rank, index| {
        let (program, tensors) = &prepared[index as usize];
        rank.run(*program)?;
        tensors.iter().zip(0..).try_for_each(|(x, number)| check(rank, *x, rows, number, size))?;
        Ok(*program)
    })
}

fn check_and_time(ranks: &mut [Rank], rows: u32) -> Result<Duration> {
    let programs = checked_programs(ranks, rows, ALL_REDUCES)?;
    let mut time_of = |runs: u32| -> Result<Duration> {
        let times = on_each(ranks, |rank, index| {
            let start = Instant::now();
            (0..runs).try_for_each(|_| rank.run(programs[index as usize]))?;
            block_on(rank.fence(Queue::Compute)).map(|()| start.elapsed())
        })?;
        // The rank that started last waited least for the others.
        Ok(times.into_iter().min().unwrap_or_default() / runs)
    };
    let mut best = time_of(1)?;
    for _ in 0..if best < SAMPLE { 3 } else { 0 } {
        best = best.min(time_of(SAMPLE.div_duration_f64(best).min(256.0) as u32)?);
    }
    Ok(best / ALL_REDUCES)
}

/// Small integers, whose sums are exact in bf16 in any order, and differ from place to place.
fn addends(rank: u32, number: u32, rows: u32) -> impl Iterator<Item = f32> {
    let mut rng =
        fastrand::Rng::with_seed(u64::from(rank) << 32 | u64::from(number + ALL_REDUCES * rows));
    (0..rows * WIDTH).map(move |_| rng.i8(-16..16).into())
}

fn prepare(rank: &mut Rank, index: u32, rows: u32, count: u32) -> Result<(ProgramId, Vec<Tensor>)> {
    let batch = bare_batch(rank, rows)?;
    let tensor = |number| {
        let (dtype, values) = (Dtype::Bf16, addends(index, number, rows).collect::<Vec<_>>());
        Ok(Tensor { buffer: upload(rank, &dtype.encode(&values))?, dtype, width: WIDTH })
    };
    let tensors: Vec<_> = (0..count).map(tensor).collect::<Result<_>>()?;
    let ops: Vec<_> = tensors.iter().map(|&x| Op::AllReduce(AllReduce { batch, x })).collect();
    Ok((rank.prepare(&ops)?, tensors))
}

fn check(rank: &mut Rank, x: Tensor, rows: u32, number: u32, ranks: u32) -> Result<()> {
    let bytes = block_on(read_all(rank, x.buffer, u64::from(rows) * ROW_BYTES))?;
    let mut rest = x.dtype.decode(&bytes);
    for index in 0..ranks {
        rest.iter_mut()
            .zip(addends(index, number, rows))
            .for_each(|(rest, addend)| *rest -= addend);
    }
    match rest.iter().filter(|&&rest| rest != 0.0).count() {
        0 => Ok(()),
        wrong => {
            Err(DeviceError(format!("{wrong} of {} all-reduced values are wrong", rest.len())))
        }
    }
}

/// Runs `work` for all ranks side by side, since a call of NCCL's may wait for the others'.
pub(super) fn on_each<T: Send>(
    ranks: &mut [Rank],
    work: impl Fn(&mut Rank, u32) -> Result<T> + Sync,
) -> Result<Vec<T>> {
    std::thread::scope(|scope| {
        let work = &work;
        let spawn = |(rank, index)| scope.spawn(move || work(rank, index));
        let threads: Vec<_> = ranks.iter_mut().zip(0..).map(spawn).collect();
        let join = |thread: std::thread::ScopedJoinHandle<'_, Result<T>>| {
            thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        };
        threads.into_iter().map(join).collect()
    })
}
