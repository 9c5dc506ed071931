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
    entries: Mutex<HashMap<u64, (String, Sender<Cause>)>>,
    next_key: AtomicU64,
}

/// One request's entry. Dropping it cancels the request.
pub struct Stopper {
    active: Arc<Active>,
    key: u64,
}

impl Active {
    pub fn add(self: &Arc<Self>, name: String, stop: Sender<Cause>) -> Stopper {
        let key = self.next_key.fetch_add(1, Ordering::Relaxed);
        self.lock().insert(key, (name, stop));
        Stopper { active: self.clone(), key }
    }

    /// Aborts every request whose name `matches`.
    pub fn abort(&self, matches: impl Fn(&str) -> bool) {
        for (_, (_, stop)) in self.lock().extract_if(|_, (name, _)| matches(name)) {
            // The request may have just ended by itself.
            _ = stop.send(Cause::Aborted);
        }
    }

    fn lock(&self) -> MutexGuard<'_, HashMap<u64, (String, Sender<Cause>)>> {
        self.entries.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Stopper {
    pub fn stop(&self, cause: Cause) {
        if let Some((_, stop)) = self.active.lock().remove(&self.key) {
            _ = stop.send(cause);
        }
    }
}

impl Drop for Stopper {
    fn drop(&mut self) {
        self.active.lock().remove(&self.key);
    }
}
