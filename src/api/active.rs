//! The requests in flight, so that they can be ended early by name.

use std::{
    collections::HashMap,
    sync::{
        Arc, Mutex, MutexGuard, PoisonError,
        atomic::{AtomicU64, Ordering},
    },
};

use futures_channel::oneshot::Sender;

use crate::request::Cause;

/// Clients choose names and may repeat them, so entries are keyed by a counter.
#[derive(Default)]
pub struct Active {
    entries: Mutex<HashMap<u64, Entry>>,
    next_key: AtomicU64,
}

struct Entry {
    /// The name of the API key that sent it.
    owner: String,
    name: String,
    stop: Sender<Cause>,
}

/// One request's entry. Dropping it cancels the request.
pub struct Stopper {
    active: Arc<Active>,
    key: u64,
}

impl Active {
    pub fn add(self: &Arc<Self>, owner: String, name: String, stop: Sender<Cause>) -> Stopper {
        let key = self.next_key.fetch_add(1, Ordering::Relaxed);
        self.lock().insert(key, Entry { owner, name, stop });
        Stopper { active: self.clone(), key }
    }

    /// Aborts every request whose name `matches`, among those of `owner` if one is given.
    pub fn abort(&self, owner: Option<&str>, matches: impl Fn(&str) -> bool) {
        let is_meant =
            |entry: &Entry| owner.is_none_or(|o| o == entry.owner) && matches(&entry.name);
        for (_, Entry { stop, .. }) in self.lock().extract_if(|_, entry| is_meant(entry)) {
            // The request may have just ended by itself.
            _ = stop.send(Cause::Aborted);
        }
    }

    fn lock(&self) -> MutexGuard<'_, HashMap<u64, Entry>> {
        self.entries.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Stopper {
    pub fn stop(&self, cause: Cause) {
        if let Some(Entry { stop, .. }) = self.active.lock().remove(&self.key) {
            _ = stop.send(cause);
        }
    }
}

impl Drop for Stopper {
    fn drop(&mut self) {
        self.active.lock().remove(&self.key);
    }
}
