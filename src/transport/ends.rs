//! The two ends of a link, and their bounds. Dropping the receiver, or every sender, closes the link
//! once what was sent has been written.

use std::sync::Arc;

use serde::{Serialize, de::DeserializeOwned};
use tokio::sync::{mpsc, watch};

use super::Error;

/// The limit on a frame's message, and on its payload.
pub const MAX_PART_BYTES: usize = 64 << 20;
/// Senders of bulk should wait while more than this is unwritten.
const ROOM_BYTES: usize = 32 << 20;
/// A link with more than this unwritten is closed.
const MAX_UNWRITTEN_BYTES: usize = 512 << 20;
/// The link stops reading while this many frames are unreceived.
const MAX_UNREAD_FRAMES: usize = 8;

/// A message in MessagePack, and bytes that are passed on as they are.
#[derive(Default)]
pub struct Frame<Payload> {
    pub message: Vec<u8>,
    pub payload: Payload,
}

pub type Outgoing = Frame<Option<Arc<Vec<u8>>>>;

impl Outgoing {
    pub fn payload(&self) -> &[u8] {
        self.payload.as_deref().map_or(&[], Vec::as_slice)
    }

    fn held_bytes(&self) -> usize {
        size_of::<Self>() + self.message.capacity() + self.payload().len()
    }
}

#[derive(Default)]
pub struct State {
    unwritten_bytes: watch::Sender<usize>,
    /// Why the link has ended, once it has.
    end: watch::Sender<Option<Error>>,
}

impl State {
    pub fn written(&self, frame: &Outgoing) {
        self.unwritten_bytes.send_modify(|bytes| *bytes -= frame.held_bytes());
    }

    /// Keeps the first reason.
    pub fn end(&self, why: Error) {
        self.end.send_modify(|end| _ = end.get_or_insert(why));
    }

    pub async fn ended(&self) -> Error {
        let mut end = self.end.subscribe();
        let end = end.wait_for(Option::is_some).await;
        end.ok().and_then(|why| why.clone()).unwrap_or(Error::Closed)
    }
}

/// The transport's side of both ends.
pub struct Queues {
    pub outgoing: mpsc::UnboundedReceiver<Outgoing>,
    pub incoming: mpsc::Sender<Frame<Vec<u8>>>,
    pub state: Arc<State>,
}

pub fn new() -> (Sender, Receiver, Queues) {
    let (frames, outgoing) = mpsc::unbounded_channel();
    let (incoming, inbox) = mpsc::channel(MAX_UNREAD_FRAMES);
    let state = Arc::new(State::default());
    let sender = Sender { frames, state: state.clone() };
    (sender, Receiver { inbox, state: state.clone() }, Queues { outgoing, incoming, state })
}

/// Sending never waits, and works on any thread. A failure ends the link, which the receiver reports.
#[derive(Clone)]
pub struct Sender {
    frames: mpsc::UnboundedSender<Outgoing>,
    state: Arc<State>,
}

impl Sender {
    pub fn send(&self, message: &impl Serialize) {
        self.queue(message, None);
    }

    /// The payload is not copied.
    pub fn send_with(&self, message: &impl Serialize, payload: Arc<Vec<u8>>) {
        self.queue(message, Some(payload));
    }

    /// Waits until little is unwritten, or the link has ended.
    pub async fn room(&self) {
        let mut unwritten = self.state.unwritten_bytes.subscribe();
        tokio::select! {
            _ = unwritten.wait_for(|&bytes| bytes < ROOM_BYTES) => {}
            _ = self.state.ended() => {}
        }
    }

    pub fn has_room(&self) -> bool {
        *self.state.unwritten_bytes.borrow() < ROOM_BYTES
    }

    fn queue(&self, message: &impl Serialize, payload: Option<Arc<Vec<u8>>>) {
        let frame = match rmp_serde::to_vec_named(message) {
            Ok(message) => Outgoing { message, payload },
            Err(error) => return self.state.end(Error::Malformed(error.to_string())),
        };
        let largest = frame.message.len().max(frame.payload().len());
        if largest > MAX_PART_BYTES {
            return self.state.end(Error::TooLarge(largest));
        }
        self.state.unwritten_bytes.send_modify(|bytes| *bytes += frame.held_bytes());
        if *self.state.unwritten_bytes.borrow() > MAX_UNWRITTEN_BYTES {
            return self.state.end(Error::Backlog);
        }
        // No frame may follow one that was dropped.
        if self.state.end.borrow().is_none() {
            _ = self.frames.send(frame);
        }
    }
}

pub struct Receiver {
    inbox: mpsc::Receiver<Frame<Vec<u8>>>,
    state: Arc<State>,
}

impl Receiver {
    /// The next message and its payload. Any error ends the link. Safe to cancel.
    pub async fn recv<M: DeserializeOwned>(&mut self) -> Result<(M, Vec<u8>), Error> {
        let Some(frame) = self.inbox.recv().await else { return Err(self.state.ended().await) };
        let message = rmp_serde::from_slice(&frame.message)
            .map_err(|error| Error::Malformed(error.to_string()))
            .inspect_err(|error| self.state.end(error.clone()))?;
        Ok((message, frame.payload))
    }
}
