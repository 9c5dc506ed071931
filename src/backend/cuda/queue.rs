//! One stream, with its pinned staging ring and the thread that waits for it.
//!
//! Transfers take the ring's bytes in order. A *mark* is an event in the stream; when the waiting
//! thread sees it pass, it answers the read or fence behind it and frees all that was taken before.
//! So a write costs no event and no wake-up of its own.

use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::thread::{self, JoinHandle};

use futures_channel::oneshot;

use super::driver::{Address, Context, Event, Pinned, Stream};
use super::group::Mailboxes;
use crate::backend::{DeviceError, MAX_READ_BYTES, Pending, Result};

/// The most bytes that one transfer stages.
pub const MAX_STAGED_BYTES: u64 = MAX_READ_BYTES;
/// One transfer's room each for unmarked writes, the gap at the ring's end and the transfer itself,
/// and one more so that the next can be filled meanwhile.
const RING_BYTES: u64 = 4 * MAX_STAGED_BYTES;
const MAX_MARKS: usize = 256;

enum Reply {
    Nobody,
    Fence(oneshot::Sender<Result<()>>),
    Read { to: oneshot::Sender<Result<Vec<u8>>>, offset: u64, bytes: usize },
}

struct Mark {
    event: Event,
    /// The count of bytes taken from the ring so far.
    taken: u64,
}

struct Waiter {
    marks: Sender<(Mark, Reply)>,
    thread: JoinHandle<()>,
}

pub struct StagedQueue {
    pub stream: Stream,
    ring: Arc<Pinned>,
    /// Counts of ring bytes since the start: `freed <= marked <= taken`.
    taken: u64,
    marked: u64,
    freed: u64,
    idle_events: Vec<Event>,
    passed: Receiver<Mark>,
    /// `None` only while it is dropped.
    waiter: Option<Waiter>,
}

impl StagedQueue {
    /// Once the `group` has raised its alarm, every read and fence fails.
    pub fn new(
        context: &Arc<Context>,
        name: String,
        group: Option<Arc<Mailboxes>>,
    ) -> Result<Self> {
        let ring = Arc::new(Pinned::new(context, RING_BYTES)?);
        let ((marks, waiting), (done, passed)) = (channel(), channel());
        let shared_ring = ring.clone();
        let thread = thread::Builder::new()
            .name(name)
            .spawn(move || answer_marks(&waiting, &done, &shared_ring, group.as_deref()))
            .map_err(|error| DeviceError(format!("cannot start a thread: {error}")))?;
        Ok(Self {
            stream: Stream::new(context)?,
            ring,
            taken: 0,
            marked: 0,
            freed: 0,
            idle_events: (0..MAX_MARKS).map(|_| Event::new(context)).collect::<Result<_>>()?,
            passed,
            waiter: Some(Waiter { marks, thread }),
        })
    }

    pub fn write(&mut self, to: Address, bytes: &[u8]) -> Result<()> {
        let addresses = (to..).step_by(MAX_STAGED_BYTES as usize);
        bytes.chunks(MAX_STAGED_BYTES as usize).zip(addresses).try_for_each(|(part, to)| {
            self.write_with(to, part.len() as u64, |staged| staged.copy_from_slice(part))
        })
    }

    /// Writes at most [`MAX_STAGED_BYTES`], which `fill` makes in place.
    pub fn write_with(
        &mut self,
        to: Address,
        bytes: u64,
        fill: impl FnOnce(&mut [u8]),
    ) -> Result<()> {
        let offset = self.take(bytes)?;
        let staged = self.ring.at(offset);
        // SAFETY: `take` gave these bytes to nobody else, until a mark behind this copy passes.
        unsafe {
            fill(std::slice::from_raw_parts_mut(staged, bytes as usize));
            self.stream.upload(to, staged, bytes as usize)
        }
    }

    pub fn read(&mut self, from: Address, bytes: u64) -> Result<Pending<Vec<u8>>> {
        let offset = self.take(bytes)?;
        // SAFETY: as in `write_with`.
        unsafe { self.stream.download(self.ring.at(offset), from, bytes as usize) }?;
        let (to, pending) = Pending::channel();
        self.mark(Reply::Read { to, offset, bytes: bytes as usize })?;
        Ok(pending)
    }

    pub fn fence(&mut self) -> Result<Pending<()>> {
        let (to, pending) = Pending::channel();
        self.mark(Reply::Fence(to))?;
        Ok(pending)
    }

    /// The offset of `bytes` adjacent bytes of the ring, once they are free.
    fn take(&mut self, bytes: u64) -> Result<u64> {
        if bytes > MAX_STAGED_BYTES {
            return Err(DeviceError(format!("{bytes} bytes are too many for one transfer")));
        }
        if self.taken - self.marked >= MAX_STAGED_BYTES {
            self.mark(Reply::Nobody)?;
        }
        let fits = self.taken % RING_BYTES + bytes <= RING_BYTES;
        let start = if fits { self.taken } else { self.taken.next_multiple_of(RING_BYTES) };
        while start + bytes - self.freed > RING_BYTES {
            self.reclaim()?;
        }
        self.taken = (start + bytes).next_multiple_of(64);
        Ok(start % RING_BYTES)
    }

    fn mark(&mut self, reply: Reply) -> Result<()> {
        if self.idle_events.is_empty() {
            self.reclaim()?;
        }
        self.stream.record(self.idle_events.last().ok_or_else(waiter_gone)?)?;
        let event = self.idle_events.pop().ok_or_else(waiter_gone)?;
        self.marked = self.taken;
        let Waiter { marks, .. } = self.waiter.as_ref().ok_or_else(waiter_gone)?;
        marks.send((Mark { event, taken: self.taken }, reply)).map_err(|_| waiter_gone())
    }

    /// Waits for the oldest mark.
    fn reclaim(&mut self) -> Result<()> {
        let Mark { event, taken } = self.passed.recv().map_err(|_| waiter_gone())?;
        self.idle_events.push(event);
        self.freed = taken;
        Ok(())
    }
}

impl Drop for StagedQueue {
    fn drop(&mut self) {
        // Unmarked writes may still be reading the ring. After a fault nothing is.
        let _ = self.stream.drain();
        if let Some(Waiter { marks, thread }) = self.waiter.take() {
            drop(marks);
            let _ = thread.join();
        }
    }
}

fn waiter_gone() -> DeviceError {
    DeviceError("the thread that waits for the GPU has ended".into())
}

fn answer_marks(
    waiting: &Receiver<(Mark, Reply)>,
    done: &Sender<Mark>,
    ring: &Pinned,
    group: Option<&Mailboxes>,
) {
    // A send fails only if nobody wants the answer any more.
    for (mark, reply) in waiting {
        let passed = mark.event.wait();
        let passed = group.map_or(Ok(()), Mailboxes::check).and(passed);
        match reply {
            Reply::Nobody => {}
            Reply::Fence(to) => drop(to.send(passed)),
            Reply::Read { to, offset, bytes } => {
                // SAFETY: the copy is done, and its bytes stay taken until the mark is sent back.
                let staged = || unsafe { std::slice::from_raw_parts(ring.at(offset), bytes) };
                drop(to.send(passed.map(|()| staged().to_vec())));
            }
        }
        drop(done.send(mark));
    }
}
