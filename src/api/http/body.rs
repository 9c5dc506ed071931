//! Reads a request's body within limits on size, time and memory, and parses it as JSON.

use std::{borrow::Cow, sync::Arc, time::Duration};

use bytes::Bytes;
use futures_util::{StreamExt, stream::BoxStream};
use serde_json::Value;
use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore},
    time::timeout,
};
use warp::http::{HeaderMap, header};

use super::Guards;
use crate::api::error::{ApiError, Kind};

/// All bodies together may be this many times the limit on one.
const BUDGET_BODIES: usize = 32;

/// A parsed value costs about 100 bytes however short its text, so size alone is no bound.
const MAX_VALUES: usize = 1 << 21;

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
    if headers.get(header::CONTENT_ENCODING).is_some_and(|encoding| encoding != "identity") {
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

/// Parses a JSON object. Nesting stops at serde_json's 128 levels.
pub fn parse(bytes: &[u8]) -> Result<Value, ApiError> {
    let bytes = bytes.strip_prefix("\u{FEFF}".as_bytes()).unwrap_or(bytes);
    if bytes.is_empty() {
        return Ok(Value::Object(Default::default()));
    }
    match serde_json::from_slice(&screen(bytes)?) {
        Ok(object @ Value::Object(_)) => Ok(object),
        Ok(_) => Err(ApiError::new(Kind::Invalid, "The body must be a JSON object.")),
        Err(error) => {
            Err(ApiError::new(Kind::Invalid, format!("The body is not valid JSON: {error}.")))
        }
    }
}

/// Bounds the number of values, and replaces lone surrogates with U+FFFD. An agent written in
/// JavaScript makes one when it cuts a tool's output inside an emoji, and resends it every turn.
fn screen(bytes: &[u8]) -> Result<Cow<'_, [u8]>, ApiError> {
    let escape = |at: usize| {
        let digits = bytes.get(at..at + 6)?.strip_prefix(b"\\u")?;
        u16::from_str_radix(str::from_utf8(digits).ok()?, 16).ok()
    };
    let mut screened = Cow::Borrowed(bytes);
    let (mut at, mut in_string, mut values) = (0, false, 0);
    while let Some(byte) = bytes.get(at) {
        match byte {
            b'"' => in_string = !in_string,
            b',' | b'[' | b'{' if !in_string => values += 1,
            b'\\' => {
                match escape(at) {
                    Some(0xD800..0xDC00) if matches!(escape(at + 6), Some(0xDC00..0xE000)) => {
                        at += 6
                    }
                    Some(0xD800..0xE000) => {
                        screened.to_mut()[at + 2..at + 6].copy_from_slice(b"fffd")
                    }
                    _ => {}
                }
                at += 1;
            }
            _ => {}
        }
        at += 1;
    }
    if values > MAX_VALUES {
        return Err(ApiError::new(
            Kind::TooLarge,
            format!("The body has over {MAX_VALUES} values."),
        ));
    }
    Ok(screened)
}
