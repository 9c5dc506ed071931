//! Timing work on a device from the host, and the device's peak rates to compare it with.

use std::time::{Duration, Instant};

use serde::Serialize;

use super::cases::{Case, Cost, ROTATION_BYTES};
use super::{Backend, Piece, Queue, Result};

const MIN_TIME: Duration = Duration::from_millis(100);

/// A device's measured peak rates of memory traffic and of arithmetic.
#[derive(Clone, Copy, Serialize)]
pub struct Roofline {
    /// Bytes read plus bytes written.
    pub copy_gb_s: f64,
    /// The rate of the instruction that its GEMMs use, if the backend can measure it.
    pub peak_tflops: Option<f64>,
}

impl Roofline {
    /// It leaves the device cleared.
    pub fn measure(device: &mut dyn Backend) -> Result<Self> {
        let caps = device.caps();
        // On a GPU, a copy must take much longer than its launch.
        let wanted = caps.memory_bytes.map_or(0, |bytes| bytes / 64).max(ROTATION_BYTES);
        let bytes = wanted.min(caps.max_buffer_bytes) & !15;
        let piece =
            Piece { from: device.alloc(bytes)?.at(0), to: device.alloc(bytes)?.at(0), bytes };
        device.write(Queue::Compute, piece.from, &vec![1; bytes.min(ROTATION_BYTES) as usize])?;
        let copy_gb_s =
            2e-9 * bytes as f64 / time(device, |device| device.copy(Queue::Compute, &[piece]))?;
        device.clear()?;
        Ok(Self { copy_gb_s, peak_tflops: device.peak_flops()?.map(|flops| flops / 1e12) })
    }

    /// How near these rates come to the nearer of the two peaks, from 0 to 1.
    pub fn share(&self, gb_s: f64, tflops: f64) -> f64 {
        (gb_s / self.copy_gb_s).max(self.peak_tflops.map_or(0.0, |peak| tflops / peak))
    }
}

impl std::fmt::Display for Roofline {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "a copy reads and writes {:.1} GB/s", self.copy_gb_s)?;
        self.peak_tflops
            .map_or(Ok(()), |peak| write!(f, ", and bare GEMM instructions reach {peak:.1} TFLOPS"))
    }
}

/// The seconds that one run of a case takes, and the least that it must move and compute.
pub fn time_case(case: &Case, device: &mut dyn Backend) -> Result<(f64, Cost)> {
    let (program, copies, cost) = case.prepare_copies(device)?;
    Ok((time(device, |device| device.run(program))? / f64::from(copies), cost))
}

/// The mean seconds of `work`, after one run to warm up, over a burst that lasts [`MIN_TIME`].
pub fn time(
    device: &mut dyn Backend,
    work: impl Fn(&mut dyn Backend) -> Result<()>,
) -> Result<f64> {
    let mut run = |runs: u32| {
        (0..runs).try_for_each(|_| work(device))?;
        pollster::block_on(device.fence(Queue::Compute))
    };
    run(1)?;
    mean_seconds(run)
}

/// The mean seconds of some work, over a burst that lasts [`MIN_TIME`]. `run` does the work so many
/// times, and waits for it.
pub fn mean_seconds<E>(
    mut run: impl FnMut(u32) -> std::result::Result<(), E>,
) -> std::result::Result<f64, E> {
    let mut burst = |runs: u32| {
        let start = Instant::now();
        run(runs).map(|()| start.elapsed())
    };
    let mut runs = 1;
    loop {
        match burst(runs)? {
            elapsed if elapsed >= MIN_TIME => return Ok(elapsed.as_secs_f64() / f64::from(runs)),
            // Aim a little past the mark, but trust a short burst only so far.
            elapsed => runs *= (1.2 * MIN_TIME.div_duration_f64(elapsed)).ceil().min(16.0) as u32,
        }
    }
}
