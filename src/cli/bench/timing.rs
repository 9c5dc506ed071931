//! Timing work on a device from the host, and the device's own limits.

use std::time::{Duration, Instant};

use serde::Serialize;

use crate::backend::cases::ROTATION_BYTES;
use crate::backend::{Backend, Piece, Queue, Result};

const MIN_TIME: Duration = Duration::from_millis(100);

/// The most that a device was seen to do.
#[derive(Clone, Copy, Serialize)]
pub struct Limits {
    /// Bytes read plus bytes written.
    pub copy_gb_s: f64,
    /// Of the instruction that its products use, if the backend can tell.
    pub peak_tflops: Option<f64>,
}

impl Limits {
    /// It leaves the device cleared.
    pub fn measure(device: &mut dyn Backend) -> Result<Self> {
        let caps = device.caps();
        // On a GPU, a copy must be long beside its launch.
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

    /// The share of whichever limit is nearer.
    pub fn share(&self, gb_s: f64, tflops: f64) -> f64 {
        (gb_s / self.copy_gb_s).max(self.peak_tflops.map_or(0.0, |peak| tflops / peak))
    }
}

impl std::fmt::Display for Limits {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "a copy reads and writes {:.1} GB/s", self.copy_gb_s)?;
        self.peak_tflops
            .map_or(Ok(()), |peak| write!(f, ", and bare products reach {peak:.1} TFLOPS"))
    }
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
