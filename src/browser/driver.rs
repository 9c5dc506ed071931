//! Carries out the scheduler's actions on the worker's event loop, for one request at a time.

use std::{future::poll_fn, time::Duration};

use anyhow::{Result, bail};

use super::now;
use crate::{
    executor::{Executor, Layout},
    request::{Cause, Ending, Event},
    runner::Runner,
    scheduler::{Action, Config, Scheduler, Sequence},
};

pub struct Driver {
    scheduler: Scheduler,
    runner: Runner,
    work_in_flight: usize,
}

impl Driver {
    pub fn new(runner: Runner) -> Self {
        let scheduler = Scheduler::new(runner.layout().clone(), &Config::default());
        Self { scheduler, runner, work_in_flight: 0 }
    }

    pub fn layout(&self) -> &Layout {
        self.runner.layout()
    }

    /// Gives `send` each of the request's events, and asks `is_stopped` after each piece of work.
    /// Returns when the device is idle, so that the next request finds this one's prefix cached.
    pub async fn run(
        &mut self,
        sequence: Sequence,
        mut send: impl FnMut(Event),
        is_stopped: impl Fn() -> bool,
    ) -> Result<Ending> {
        let id = match self.scheduler.try_admit(now(), sequence, None) {
            Ok(id) => id,
            Err(refusal) => return Ok(refusal),
        };
        let mut ending = None;
        loop {
            if ending.is_none() && is_stopped() {
                self.scheduler.cancel(id, Ending::new(Cause::Aborted, ""));
            }
            self.scheduler.advance(now());
            ending = self.act(&mut send).or(ending);
            match (self.work_in_flight, ending.take()) {
                (0, Some(ending)) => return Ok(ending),
                (0, None) => bail!("the scheduler has no work for a request that has not ended"),
                (_, so_far) => ending = so_far,
            }
            let (ticket, done) = poll_fn(|cx| self.runner.poll(cx)).await?;
            self.work_in_flight -= 1;
            self.scheduler.handle_work_done(now(), ticket, done);
        }
    }

    fn act(&mut self, send: &mut impl FnMut(Event)) -> Option<Ending> {
        let mut ending = None;
        while let Some(action) = self.scheduler.poll_action() {
            match action {
                Action::Submit(ticket, work) => {
                    self.work_in_flight += 1;
                    self.runner.submit(ticket, work);
                }
                Action::ProcessLogits(logits_updates) => self.runner.process_logits(logits_updates),
                // A slow grammar holds up no one else here.
                Action::ComputeMasks(job) => {
                    self.scheduler.handle_masks(now(), job.run(), Duration::ZERO);
                    self.scheduler.advance(now());
                }
                Action::Send(_, event) => send(event),
                Action::End(_, last, _) => ending = Some(last),
                // A browser has no disk tier and no peers.
                _ => {}
            }
        }
        ending
    }
}
