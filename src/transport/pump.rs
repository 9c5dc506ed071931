//! Moves a link's frames over a byte stream.
//!
//! ```text
//! message length: u32 | payload length: u32 | tag | message | payload | tag
//! ```
//!
//! Lengths are little-endian. A tag is keyed BLAKE3 of the frame's number and the frame so far. The
//! lengths have their own, so that a damaged one is neither allocated nor waited for. An empty frame
//! is a heartbeat.

use std::time::Duration;

use tokio::{
    io::{self, AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader, BufWriter},
    sync::mpsc,
    time::{self, sleep},
};

use super::{
    Error, Link, Peer, Stream,
    ends::{self, Frame, MAX_PART_BYTES, Outgoing, Queues, State},
    handshake::Session,
};

/// Small frames are gathered into writes and reads of this size. Larger parts bypass the buffers.
const BUFFER_BYTES: usize = 64 << 10;
/// How many heartbeats are sent within the peer's timeout.
const HEARTBEATS: u32 = 5;
const SHORTEST_HEARTBEAT: Duration = Duration::from_millis(10);

pub fn start(stream: impl Stream, session: Session, address: &str) -> Link {
    let (sender, receiver, queues) = ends::new();
    let peer = Peer { address: address.into(), incarnation: session.incarnation };
    tokio::spawn(run(stream, session, queues));
    Link { peer, sender, receiver }
}

async fn run(stream: impl Stream, session: Session, queues: Queues) {
    let Queues { mut outgoing, incoming, state } = queues;
    let (read, write) = io::split(stream);
    let mut reader = Reader::new(read, session.receive_key, session.timeout);
    let mut writer = Writer {
        stream: BufWriter::with_capacity(BUFFER_BYTES, write),
        tags: Tags::new(session.send_key),
        heartbeat: (session.peer_timeout / HEARTBEATS).max(SHORTEST_HEARTBEAT),
    };
    let writing = async {
        let written = writer.drain(&mut outgoing, incoming.closed(), &state).await;
        // Reading goes on: the peer may still send frames, and closing on unread bytes would reset
        // the connection and lose ours.
        sleep(session.timeout).await;
        written.err().unwrap_or(Error::Closed)
    };
    let why = tokio::select! {
        why = reader.deliver(&incoming) => why,
        why = writing => why,
        why = state.ended() => why,
    };
    state.end(why);
}

/// Numbers the frames of one direction, so that none can be dropped, repeated or moved.
pub struct Tags {
    key: [u8; 32],
    frames: u64,
}

impl Tags {
    pub fn new(key: [u8; 32]) -> Self {
        Self { key, frames: 0 }
    }

    pub fn begin(&mut self, lengths: &[[u8; 4]; 2]) -> blake3::Hasher {
        self.frames += 1;
        let mut hasher = blake3::Hasher::new_keyed(&self.key);
        hasher.update(&self.frames.to_le_bytes()).update(lengths.as_flattened());
        hasher
    }
}

struct Writer<W> {
    stream: BufWriter<W>,
    tags: Tags,
    heartbeat: Duration,
}

impl<W: AsyncWrite + Unpin> Writer<W> {
    /// Writes until the queue is empty and either its senders have gone or `abandoned` has come.
    async fn drain(
        &mut self,
        frames: &mut mpsc::UnboundedReceiver<Outgoing>,
        abandoned: impl Future<Output = ()>,
        state: &State,
    ) -> Result<(), Error> {
        tokio::pin!(abandoned);
        loop {
            if frames.is_empty() {
                self.stream.flush().await?;
            }
            tokio::select! {
                biased;
                frame = frames.recv() => {
                    let Some(frame) = frame else { break };
                    self.write(&frame).await?;
                    state.written(&frame);
                }
                () = &mut abandoned => break,
                () = sleep(self.heartbeat) => self.write(&Outgoing::default()).await?,
            }
        }
        Ok(self.stream.shutdown().await?)
    }

    async fn write(&mut self, frame: &Outgoing) -> io::Result<()> {
        let parts = [&frame.message, frame.payload()];
        let lengths = parts.map(|part| (part.len() as u32).to_le_bytes());
        let mut hasher = self.tags.begin(&lengths);
        self.stream.write_all(lengths.as_flattened()).await?;
        self.stream.write_all(hasher.finalize().as_bytes()).await?;
        for part in parts {
            self.stream.write_all(part).await?;
            hasher.update(part);
        }
        self.stream.write_all(hasher.finalize().as_bytes()).await
    }
}

pub struct Reader<R> {
    stream: BufReader<R>,
    tags: Tags,
    timeout: Duration,
}

impl<R: AsyncRead + Unpin> Reader<R> {
    pub fn new(stream: R, key: [u8; 32], timeout: Duration) -> Self {
        let stream = BufReader::with_capacity(BUFFER_BYTES, stream);
        Self { stream, tags: Tags::new(key), timeout }
    }

    async fn deliver(&mut self, incoming: &mpsc::Sender<Frame<Vec<u8>>>) -> Error {
        loop {
            match self.read().await {
                Ok(frame) if frame.message.is_empty() => {}
                // If the receiver has gone, the writer is closing the link.
                Ok(frame) => _ = incoming.send(frame).await,
                Err(error) => return error,
            }
        }
    }

    pub async fn read(&mut self) -> Result<Frame<Vec<u8>>, Error> {
        let mut lengths = [[0; 4]; 2];
        self.fill(lengths.as_flattened_mut()).await?;
        let mut hasher = self.tags.begin(&lengths);
        self.check_tag(&hasher).await?;
        let [message, payload] = lengths.map(|length| u32::from_le_bytes(length) as usize);
        if message.max(payload) > MAX_PART_BYTES {
            return Err(Error::TooLarge(message.max(payload)));
        }
        let (mut message, mut payload) = (vec![0; message], vec![0; payload]);
        self.fill(&mut message).await?;
        self.fill(&mut payload).await?;
        self.check_tag(hasher.update(&message).update(&payload)).await?;
        Ok(Frame { message, payload })
    }

    async fn check_tag(&mut self, hasher: &blake3::Hasher) -> Result<(), Error> {
        let mut tag = [0; 32];
        self.fill(&mut tag).await?;
        if hasher.finalize() == tag { Ok(()) } else { Err(Error::Corrupt) }
    }

    /// The timeout applies between bytes, so that a large frame may take longer.
    async fn fill(&mut self, mut rest: &mut [u8]) -> Result<(), Error> {
        while !rest.is_empty() {
            let read = time::timeout(self.timeout, self.stream.read(rest)).await;
            match read.map_err(|_| Error::Silent(self.timeout))?? {
                0 => return Err(Error::Closed),
                count => rest = &mut rest[count..],
            }
        }
        Ok(())
    }
}
