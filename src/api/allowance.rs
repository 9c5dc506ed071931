//! Bounds the memory that a request multiplies: its logprobs, and what each choice has a copy of.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

use super::error::{ApiError, Kind};

#[derive(Clone, Copy)]
struct Bounds {
    /// What a request may hold however much the others do, so that they cannot shut it out.
    assured_bytes: usize,
    request_bytes: usize,
    /// For all requests together, beyond what each is assured of.
    shared_bytes: usize,
}

impl Default for Bounds {
    fn default() -> Self {
        Self { assured_bytes: 256 << 10, request_bytes: 128 << 20, shared_bytes: 512 << 20 }
    }
}

/// What the requests of one service share.
#[derive(Default)]
pub struct Pool {
    bounds: Bounds,
    held_bytes: AtomicUsize,
}

impl Pool {
    pub fn allowance(self: &Arc<Self>) -> Arc<Allowance> {
        Arc::new(Allowance { pool: self.clone(), held_bytes: AtomicUsize::new(0) })
    }
}

/// One request's part of the pool. It goes back once the reply has been sent or abandoned.
pub struct Allowance {
    pool: Arc<Pool>,
    held_bytes: AtomicUsize,
}

impl Allowance {
    /// Takes `bytes` more, for what the field `param` asks. `advice` says how to ask for less.
    pub fn take(&self, bytes: usize, param: &str, advice: &str) -> Result<(), ApiError> {
        let Bounds { request_bytes, shared_bytes, .. } = self.pool.bounds;
        let before = self.held_bytes.load(Relaxed);
        let after = before.saturating_add(bytes);
        if after > request_bytes {
            let complaint = format!("takes the request over {request_bytes} bytes: {advice}");
            return Err(ApiError::invalid(param, complaint));
        }
        let more = self.shared(after) - self.shared(before);
        let add = |held: usize| Some(held + more).filter(|&held| held <= shared_bytes);
        if self.pool.held_bytes.fetch_update(Relaxed, Relaxed, add).is_err() {
            let message = format!("Other requests hold the memory that `{param}` needs.");
            return Err(ApiError::new(Kind::Unavailable, message));
        }
        // A request is read and then run by one task at a time, so nothing came in between.
        self.held_bytes.store(after, Relaxed);
        Ok(())
    }

    fn shared(&self, bytes: usize) -> usize {
        bytes.saturating_sub(self.pool.bounds.assured_bytes)
    }
}

impl Drop for Allowance {
    fn drop(&mut self) {
        self.pool.held_bytes.fetch_sub(self.shared(self.held_bytes.load(Relaxed)), Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        api::tokens::{Keep, Tokens},
        request::Token,
    };

    fn pool() -> Arc<Pool> {
        let bounds = Bounds { assured_bytes: 10, request_bytes: 100, shared_bytes: 150 };
        Arc::new(Pool { bounds, ..Pool::default() })
    }

    #[test]
    fn large_requests_wait_for_each_other_and_never_shut_out_a_small_one() {
        let pool = pool();
        let take = |bytes| {
            let allowance = pool.allowance();
            allowance.take(bytes, "n", "").map(|()| allowance).map_err(|error| error.kind)
        };
        assert_eq!(take(101).err(), Some(Kind::Invalid));
        let (first, _second) = (take(100).unwrap(), take(70).unwrap());
        assert_eq!((take(11).err(), take(10).err()), (Some(Kind::Unavailable), None));
        drop(first);
        assert_eq!((take(100).err(), pool.held_bytes.load(Relaxed)), (None, 60));
    }

    #[test]
    fn only_logprobs_that_are_all_kept_count_and_they_count_until_they_are_written() {
        let (pool, token) = (pool(), Token { id: 1, logprob: -1.0, top: vec![(2, -0.5)] });
        let fill = |keep| {
            let mut tokens = Tokens::new(keep, pool.allowance());
            let pushed = (0..50).take_while(|_| tokens.push_output(&token).is_ok()).count();
            (pushed, Arc::new(tokens))
        };
        assert_eq!([Keep::None, Keep::Unwritten, Keep::All].map(|keep| fill(keep).0), [50, 50, 4]);
        let unwritten = fill(Keep::All).1.range(0..4);
        assert_eq!(pool.held_bytes.load(Relaxed), 4 * 24 - 10);
        assert_eq!(unwritten.collect::<Vec<_>>(), vec![token; 4]);
        assert_eq!(pool.held_bytes.load(Relaxed), 0);
    }
}
