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
    /// At each prompt's first choice, its tokens until one of its choices starts.
    unstarted: Vec<Option<u64>>,
    running: u64,
}

impl Account {
    /// `prompt_tokens` has an item for each choice: `None` if it shares the prompt before it.
    pub fn open(
        key: &Arc<Key>,
        recorder: &Arc<Recorder>,
        prompt_tokens: Vec<Option<u64>>,
    ) -> Result<Self, ApiError> {
        let (running, tokens) = (prompt_tokens.len() as u64, prompt_tokens.iter().flatten().sum());
        let taken = key.quota.take(Instant::now(), key.limits, running, tokens);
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
                // By any of its choices, since a client may abort the first alone.
                let prompt = self.unstarted[..=index].iter_mut().flatten().next_back();
                let prompt_tokens = prompt.map_or(0, std::mem::take);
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
        let tokens = self.unstarted.iter().flatten().sum();
        self.key.quota.give_back(Instant::now(), self.running, tokens);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{api::keys::Limits, request::CachedTokens};

    #[test]
    fn a_prompt_is_paid_for_once_by_whichever_of_its_choices_starts() {
        let limits = Limits { tokens_per_minute: Some(100), ..Limits::default() };
        let (key, recorder) = (Arc::new(Key { limits, ..Key::default() }), Recorder::unrecorded());
        let open = |prompt_tokens| Account::open(&key, &recorder, prompt_tokens).ok();
        let mut account = open(vec![Some(30), None, Some(60), None, None]).unwrap();
        for index in [4, 3] {
            account.see(index, &Event::Started(CachedTokens::default()));
        }
        drop(account);
        assert_eq!([100, 40].map(|tokens| open(vec![Some(tokens)]).is_some()), [false, true]);
        let page = recorder.render_metrics(&[]);
        let counted = page.lines().find(|line| line.starts_with("weir_key_prompt_tokens_total"));
        assert!(counted.unwrap().ends_with(" 60"), "{counted:?}");
    }
}
