//! Moves a link's frames over its TLS stream, on a task of its own, so that neither the scheduler's
//! thread nor a request's task spends time on encryption.
//!
//! ```text
//! message length: u32 | payload length: u32 | message | payload
//! ```
//!
//! Lengths are little-endian. An empty frame is a heartbeat.

use std::time::Duration;

use tokio::{
    io::{self, AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufWriter},
    sync::mpsc,
    time::{self, sleep},
};

use super::{
    Error, Link, Peer, Stream,
    ends::{self, Frame, MAX_PART_BYTES, Outgoing, Queues, State},
    handshake::Session,
};

/// Small frames are gathered into TLS records, which hold this much. Larger parts bypass the buffer.
const BUFFER_BYTES: usize = 16 << 10;
/// How many heartbeats are sent within the peer's timeout.
const HEARTBEATS: u32 = 5;
const SHORTEST_HEARTBEAT: Duration = Duration::from_millis(10);

pub fn start(session: Session<impl Stream>, address: &str) -> Link {
    let (sender, receiver, queues) = ends::new();
    let peer = Peer { address: address.into(), incarnation: session.incarnation };
    tokio::spawn(run(session, queues));
    Link { peer, sender, receiver }
}

async fn run(session: Session<impl Stream>, queues: Queues) {
    let Queues { mut outgoing, incoming, state } = queues;
    let Session { stream, timeout, peer_timeout, .. } = session;
    let (read, write) = io::split(stream);
    let mut reader = Reader { stream: read, timeout };
    let mut writer = Writer {
        stream: BufWriter::with_capacity(BUFFER_BYTES, write),
        heartbeat: (peer_timeout / HEARTBEATS).max(SHORTEST_HEARTBEAT),
    };
    let writing = async {
        let written = writer.drain(&mut outgoing, incoming.closed(), &state).await;
        // Reading goes on: the peer may still send frames, and closing on unread bytes would reset
        // the connection and lose ours.
        sleep(timeout).await;
        written.err().unwrap_or(Error::Closed)
    };
    let why = tokio::select! {
        why = reader.deliver(&incoming) => why,
        why = writing => why,
        why = state.ended() => why,
    };
    state.end(why);
}

struct Writer<W> {
    stream: BufWriter<W>,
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
        for part in [lengths.as_flattened(), parts[0], parts[1]] {
            self.stream.write_all(part).await?;
        }
        Ok(())
    }
}

pub struct Reader<R> {
    pub stream: R,
    pub timeout: Duration,
}

impl<R: AsyncRead + Unpin> Reader<R> {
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
        let [message, payload] = lengths.map(|length| u32::from_le_bytes(length) as usize);
        if message.max(payload) > MAX_PART_BYTES {
            return Err(Error::TooLarge(message.max(payload)));
        }
        let (mut message, mut payload) = (vec![0; message], vec![0; payload]);
        self.fill(&mut message).await?;
        self.fill(&mut payload).await?;
        Ok(Frame { message, payload })
    }

    /// The timeout applies between TLS records, so that a large frame may take longer.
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
