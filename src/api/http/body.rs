//! Reads a request's body within limits on size, time and memory.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use futures_util::{StreamExt, stream::BoxStream};
use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore},
    time::timeout,
};
use warp::http::{HeaderMap, header};

use super::Guards;
use crate::api::error::{ApiError, Kind};

/// All bodies together may be this many times the limit on one.
const BUDGET_BODIES: usize = 32;

pub type Body = BoxStream<'static, Result<Bytes, warp::Error>>;

/// A body, with its share of the budget.
pub struct Held {
    bytes: Vec<u8>,
    permit: OwnedSemaphorePermit,
}

impl Held {
    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }
}

pub fn budget(guards: &Guards) -> Semaphore {
    Semaphore::new(guards.max_body_bytes.max(1 << 20).div_ceil(1024) * BUDGET_BODIES)
}

pub async fn read(
    body: &mut Body,
    headers: &HeaderMap,
    guards: &Guards,
    budget: &Arc<Semaphore>,
) -> Result<Held, ApiError> {
    let check_size = |bytes: usize| {
        let message = || format!("The body exceeds the limit of {} bytes.", guards.max_body_bytes);
        (bytes <= guards.max_body_bytes)
            .then_some(())
            .ok_or_else(|| ApiError::new(Kind::TooLarge, message()))
    };
    let reserve = |kibibytes: usize| {
        let busy =
            |_| ApiError::new(Kind::Unavailable, "The server is receiving too much at once.");
        budget.clone().try_acquire_many_owned(kibibytes as u32).map_err(busy)
    };
    let encoding = headers.get(header::CONTENT_ENCODING);
    if encoding.is_some_and(|name| !name.as_bytes().eq_ignore_ascii_case(b"identity")) {
        return Err(ApiError::invalid("Content-Encoding", "is not supported: send plain JSON"));
    }
    let declared = headers.get(header::CONTENT_LENGTH).and_then(|n| n.to_str().ok()?.parse().ok());
    check_size(declared.unwrap_or(0))?;
    let collect = async {
        let mut held = Held { bytes: Vec::new(), permit: reserve(0)? };
        while let Some(chunk) = body.next().await {
            let chunk = chunk.map_err(|_| ApiError::new(Kind::Invalid, "The body was cut off."))?;
            let size = held.bytes.len() + chunk.len();
            check_size(size)?;
            held.permit.merge(reserve(size.div_ceil(1024) - held.permit.num_permits())?);
            held.bytes.extend_from_slice(&chunk);
        }
        Ok(held)
    };
    timeout(guards.body_timeout, collect).await.unwrap_or_else(|_| {
        let message = format!("The body did not arrive within {:?}.", guards.body_timeout);
        Err(ApiError::new(Kind::Timeout, message))
    })
}

/// Reads on for a moment after a refusal. Many clients look for a reply only once they have sent
/// everything, and would otherwise see a broken pipe.
pub fn discard(mut body: Body) {
    let drain = async move { while let Some(Ok(_)) = body.next().await {} };
    tokio::spawn(timeout(Duration::from_secs(5), drain));
}
