//! The channel between the driver and one request's reader.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
    task::{Poll, ready},
};

use futures_channel::{mpsc, oneshot};
use futures_util::{FutureExt, StreamExt, future::poll_fn, stream};

use super::engine::Shared;
use crate::request::{Cause, Event, Generation, Token};

/// A reader that falls this far behind has stopped reading.
const MAX_UNREAD_BYTES: usize = 4 << 20;

/// The driver's end.
pub struct Client {
    events: mpsc::UnboundedSender<Event>,
    unread_bytes: Arc<AtomicUsize>,
}

impl Client {
    /// Both ends, and a future that resolves when the reader stops the request or goes away.
    pub fn connect(shared: Arc<Shared>) -> (Self, Generation, impl Future<Output = Cause> + use<>) {
        let (events, mut inbox) = mpsc::unbounded();
        let (stop, mut stopped) = oneshot::channel();
        let (present, mut gone) = oneshot::channel::<()>();
        let client = Self { events, unread_bytes: Arc::default() };

        let unread_bytes = client.unread_bytes.clone();
        let mut present = Some(present);
        let events = stream::poll_fn(move |cx| {
            if present.is_none() {
                return Poll::Ready(None);
            }
            let event = ready!(inbox.poll_next_unpin(cx)).inspect(|event| {
                unread_bytes.fetch_sub(size_of_event(event), Ordering::Relaxed);
            });
            let event = event.unwrap_or_else(|| Event::End(shared.last_word()));
            present.take_if(|_| matches!(event, Event::End(_)));
            Poll::Ready(Some(event))
        });
        let departure = poll_fn(move |cx| {
            // In this order, so that a cause sent just before the reader left is not missed.
            let left = gone.poll_unpin(cx);
            match stopped.poll_unpin(cx) {
                Poll::Ready(Ok(cause)) => Poll::Ready(cause),
                _ => left.map(|_| Cause::ClientGone),
            }
        });
        (client, Generation { events: events.boxed(), stop }, departure)
    }

    /// Sends an event. Returns whether the reader is keeping up.
    pub fn send(&self, event: Event) -> bool {
        let unread = self.unread_bytes.fetch_add(size_of_event(&event), Ordering::Relaxed);
        // A reader that has gone is noticed through its departure.
        let _ = self.events.unbounded_send(event);
        unread <= MAX_UNREAD_BYTES
    }
}

fn size_of_event(event: &Event) -> usize {
    let alternatives = |token: &Token| size_of_val(token.top.as_slice());
    size_of::<Event>()
        + match event {
            Event::Token(token) => alternatives(token),
            Event::Scored(tokens) => tokens.iter().map(|t| size_of_val(t) + alternatives(t)).sum(),
            Event::Started(_) | Event::End(_) => 0,
        }
}
