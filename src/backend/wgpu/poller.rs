//! The thread that waits for submitted work, and so runs wgpu's callbacks. A browser needs none.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::mpsc::{Sender, channel};
use std::thread::{Builder, JoinHandle};

use super::faults::Faults;
use crate::backend::{DeviceError, Result};

pub struct Poller(Option<(Sender<wgpu::SubmissionIndex>, JoinHandle<()>)>);

impl Poller {
    pub fn start(device: wgpu::Device, faults: Arc<Faults>) -> Result<Self> {
        let (sender, submissions) = channel();
        let run = move || {
            for index in submissions {
                if let Err(cause) = wait(&device, index) {
                    faults.report(DeviceError(format!("waiting for the GPU failed: {cause}")));
                }
            }
        };
        let thread = Builder::new().name("wgpu-poller".into()).spawn(run);
        let thread = thread.map_err(|error| DeviceError(format!("starting a thread: {error}")))?;
        Ok(Self(Some((sender, thread))))
    }

    pub fn follow(&self, submission: wgpu::SubmissionIndex) {
        if let Some((sender, _)) = &self.0 {
            // The thread lasts as long as the sender.
            let _ = sender.send(submission);
        }
    }
}

fn wait(device: &wgpu::Device, index: wgpu::SubmissionIndex) -> std::result::Result<(), String> {
    let wait = wgpu::PollType::Wait { submission_index: Some(index), timeout: None };
    // wgpu panics if the driver fails during a wait.
    match catch_unwind(AssertUnwindSafe(|| device.poll(wait))) {
        Ok(polled) => polled.map(drop).map_err(|error| error.to_string()),
        Err(panic) => Err(panic.downcast_ref::<String>().cloned().unwrap_or_default()),
    }
}

impl Drop for Poller {
    /// Waits for the work in flight: a driver may crash if the process ends under it.
    fn drop(&mut self) {
        if let Some((sender, thread)) = self.0.take() {
            drop(sender);
            let _ = thread.join();
        }
    }
}
