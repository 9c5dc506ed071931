//! Counts one request against its key's limits and into its usage, token by token, so that one
//! that is cut off counts what it has used.

use std::{sync::Arc, time::Instant};

use super::Key;
use crate::{
    api::error::ApiError,
    request::Event,
    telemetry::{Recorder, record::Counts},
};

/// Dropping it gives back what the request still holds of the quota.
pub struct Account {
    key: Arc<Key>,
    recorder: Arc<Recorder>,
    /// For each choice that has not started, the prompt tokens that it will count.
    unstarted: Vec<u64>,
    running: u64,
}

impl Account {
    /// `prompt_tokens` has an item for each choice.
    pub fn open(
        key: &Arc<Key>,
        recorder: &Arc<Recorder>,
        prompt_tokens: Vec<u64>,
    ) -> Result<Self, ApiError> {
        let running = prompt_tokens.len() as u64;
        let taken = key.quota.take(Instant::now(), key.limits, running, prompt_tokens.iter().sum());
        let throttled = Counts { throttled_requests: 1, ..Counts::default() };
        taken.inspect_err(|_| recorder.used(key.usage_name(), throttled))?;
        Ok(Self { key: key.clone(), recorder: recorder.clone(), unstarted: prompt_tokens, running })
    }

    pub fn admitted(&self) {
        self.count(Counts { requests: 1, ..Counts::default() });
    }

    /// Takes note of the start and the end of the choice at `index`.
    pub fn see(&mut self, index: usize, event: &Event) {
        match event {
            Event::Started(cached) => {
                let prompt_tokens = std::mem::take(&mut self.unstarted[index]);
                let cached_tokens = prompt_tokens.min(cached.total().into());
                self.count(Counts { prompt_tokens, cached_tokens, ..Counts::default() });
            }
            // Before the client hears of it, so that its next request finds room.
            Event::End(_) => {
                self.running -= 1;
                self.key.quota.give_back(Instant::now(), 1, 0);
            }
            _ => {}
        }
    }

    pub fn generated(&self, output_tokens: u64) {
        if self.key.limits.tokens_per_minute.is_some() {
            self.key.quota.spend(Instant::now(), output_tokens);
        }
        self.count(Counts { output_tokens, ..Counts::default() });
    }

    fn count(&self, counts: Counts) {
        self.recorder.used(self.key.usage_name(), counts);
    }
}

impl Drop for Account {
    fn drop(&mut self) {
        self.key.quota.give_back(Instant::now(), self.running, self.unstarted.iter().sum());
    }
}
