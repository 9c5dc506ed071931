//! The bodies of replies: JSON, and server-sent events.

use std::{
    convert::Infallible,
    sync::{Mutex, PoisonError},
    time::SystemTime,
};

use futures_util::{Stream, StreamExt, stream};
use serde::Serialize;
use serde_json::Value;
use warp::{
    Reply,
    http::{
        HeaderValue,
        header::{CACHE_CONTROL, CONTENT_TYPE},
    },
    reply::Response,
};

pub fn json(body: &impl Serialize) -> Response {
    warp::reply::json(body).into_response()
}

/// Server-sent events that are yet to be written. `warp::sse` leaves out the space after `data:`,
/// which some clients need.
#[derive(Default)]
pub struct Events(pub Vec<u8>);

impl Events {
    pub fn data(&mut self, data: &Value) {
        self.0.extend_from_slice(b"data: ");
        serde_json::to_writer(&mut self.0, data).expect("JSON can be written to memory");
        self.0.extend_from_slice(b"\n\n");
    }

    /// An event that is named after its data's `type`.
    pub fn typed(&mut self, data: &Value) {
        let name = data["type"].as_str().unwrap_or_default();
        self.0.extend([b"event: ", name.as_bytes(), b"\n"].into_iter().flatten());
        self.data(data);
    }

    pub fn comment(&mut self) {
        self.0.extend_from_slice(b": keep-alive\n\n");
    }

    pub fn done(&mut self) {
        self.0.extend_from_slice(b"data: [DONE]\n\n");
    }
}

pub fn event_stream(events: impl Stream<Item = Events> + Send + 'static) -> Response {
    // warp wants a `Sync` stream. The mutex provides that, and is never locked.
    let mut events = Mutex::new(events.map(|events| Ok::<_, Infallible>(events.0)).boxed());
    let body = stream::poll_fn(move |context| {
        events.get_mut().unwrap_or_else(PoisonError::into_inner).poll_next_unpin(context)
    });
    let mut response = warp::reply::stream(body).into_response();
    let headers = response.headers_mut();
    headers.insert(CONTENT_TYPE, HeaderValue::from_static("text/event-stream; charset=utf-8"));
    headers.insert(CACHE_CONTROL, HeaderValue::from_static("no-cache"));
    // Keeps nginx from holding events back.
    headers.insert("x-accel-buffering", HeaderValue::from_static("no"));
    response
}

pub fn unix_time() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |elapsed| elapsed.as_secs())
}

pub fn random() -> u64 {
    getrandom::u64().expect("the operating system provides random numbers")
}

/// A name that nothing else has.
pub fn new_id() -> String {
    format!("{:016x}{:08x}", random(), random() as u32)
}
