//! Mutual authentication. The secret never travels: each end proves that it can hash both greetings
//! with it. The caller proves first, so a stranger who dials learns nothing to test guesses on.
//!
//! ```text
//! caller:   greeting            proof
//! answerer:           greeting         proof, or zeros for a refusal
//! ```

use std::time::Duration;

use anyhow::ensure;
use bytemuck::{Pod, Zeroable};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::{Error, Node, Purpose, Stream, VERSION};

const MAGIC: [u8; 4] = *b"weir";
const PURPOSES: [Purpose; 2] = [Purpose::Requests, Purpose::KvTransfer];
const MIN_SECRET_BYTES: usize = 16;

/// Held as a derived key, and cannot be printed.
#[derive(Clone)]
pub struct Secret([u8; 32]);

impl Secret {
    /// Ignores white space around `text`, such as a file's last newline.
    pub fn new(text: &str) -> anyhow::Result<Self> {
        let text = text.trim();
        ensure!(text.len() >= MIN_SECRET_BYTES, "it must have at least {MIN_SECRET_BYTES} bytes");
        Ok(Self(blake3::derive_key("weir link secret v1", text.as_bytes())))
    }

    /// The text of a new secret.
    pub fn generate() -> String {
        blake3::Hash::from_bytes(random()).to_string()
    }
}

pub fn random<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes).expect("the system has a source of randomness");
    bytes
}

/// The result of a handshake.
pub struct Session {
    pub send_key: [u8; 32],
    pub receive_key: [u8; 32],
    pub incarnation: u64,
    pub timeout: Duration,
    pub peer_timeout: Duration,
}

/// Numbers are little-endian. Every version of the protocol keeps the first two fields.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Greeting {
    magic: [u8; 4],
    version: [u8; 4],
    purpose: u8,
    timeout_ms: [u8; 4],
    incarnation: [u8; 8],
    nonce: [u8; 32],
}

impl Greeting {
    fn new(node: &Node, purpose: u8) -> Self {
        Self {
            magic: MAGIC,
            version: VERSION.to_le_bytes(),
            purpose,
            timeout_ms: u32::try_from(node.timeout.as_millis()).unwrap_or(u32::MAX).to_le_bytes(),
            incarnation: node.incarnation.to_le_bytes(),
            nonce: random(),
        }
    }

    async fn read(stream: &mut impl Stream) -> Result<Self, Error> {
        const LASTING: usize = std::mem::offset_of!(Greeting, purpose);
        let mut greeting = Self::zeroed();
        stream.read_exact(&mut bytemuck::bytes_of_mut(&mut greeting)[..LASTING]).await?;
        match (greeting.magic, u32::from_le_bytes(greeting.version)) {
            (MAGIC, VERSION) => {}
            (MAGIC, other) => return Err(Error::Version(other)),
            _ => return Err(Error::Foreign),
        }
        stream.read_exact(&mut bytemuck::bytes_of_mut(&mut greeting)[LASTING..]).await?;
        Ok(greeting)
    }
}

/// A proof and a key for frames, good for one direction of one connection.
struct Credentials {
    proof: blake3::Hash,
    key: [u8; 32],
}

/// The caller's credentials, then the answerer's.
fn credentials(secret: &Secret, greetings: [Greeting; 2]) -> [Credentials; 2] {
    let mut derived = [[[0; 32]; 2]; 2];
    let mut hasher = blake3::Hasher::new_keyed(&secret.0);
    let mut output = hasher.update(bytemuck::cast_slice(&greetings)).finalize_xof();
    output.fill(derived.as_flattened_mut().as_flattened_mut());
    derived.map(|[proof, key]| Credentials { proof: proof.into(), key })
}

impl Credentials {
    async fn are_shown_on(&self, stream: &mut impl Stream) -> Result<bool, Error> {
        let mut proof = [0; 32];
        stream.read_exact(&mut proof).await?;
        // Hashes compare in constant time.
        Ok(self.proof == proof)
    }
}

impl Session {
    fn new(node: &Node, peer: &Greeting, own: &Credentials, theirs: &Credentials) -> Self {
        Self {
            send_key: own.key,
            receive_key: theirs.key,
            incarnation: u64::from_le_bytes(peer.incarnation),
            timeout: node.timeout,
            peer_timeout: Duration::from_millis(u32::from_le_bytes(peer.timeout_ms).into()),
        }
    }
}

pub async fn call(
    node: &Node,
    stream: &mut impl Stream,
    purpose: Purpose,
) -> Result<Session, Error> {
    let greeting = Greeting::new(node, purpose as u8);
    stream.write_all(bytemuck::bytes_of(&greeting)).await?;
    let peer = Greeting::read(stream).await?;
    let [own, theirs] = credentials(&node.secret, [greeting, peer]);
    stream.write_all(own.proof.as_bytes()).await?;
    if !theirs.are_shown_on(stream).await? {
        return Err(Error::Secret);
    }
    Ok(Session::new(node, &peer, &own, &theirs))
}

pub async fn answer(node: &Node, stream: &mut impl Stream) -> Result<(Purpose, Session), Error> {
    let (peer, greeting) = (Greeting::read(stream).await, Greeting::new(node, 0));
    // The greeting goes even to a caller of another version, so that it can report the mismatch.
    stream.write_all(bytemuck::bytes_of(&greeting)).await?;
    let peer = peer?;
    let [theirs, own] = credentials(&node.secret, [peer, greeting]);
    if !theirs.are_shown_on(stream).await? {
        stream.write_all(&[0; 32]).await?;
        return Err(Error::Secret);
    }
    stream.write_all(own.proof.as_bytes()).await?;
    let purpose = PURPOSES.into_iter().find(|&purpose| purpose as u8 == peer.purpose);
    Ok((purpose.ok_or(Error::Foreign)?, Session::new(node, &peer, &own, &theirs)))
}
