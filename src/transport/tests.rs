use std::{net::SocketAddr, sync::Arc, time::Duration};

use tokio::{
    io::{self, AsyncReadExt, AsyncWriteExt, DuplexStream},
    time::sleep,
};

use super::{ends::MAX_PART_BYTES, *};

const SECRET: &str = "sixteen bytes or more";
const LONG: Duration = Duration::from_secs(600);
/// What a caller writes before its first frame: a greeting and a proof.
const HANDSHAKE_BYTES: usize = 53 + 32;

fn node(secret: &str, timeout: Duration) -> Arc<Node> {
    Node::new(Secret::new(secret).unwrap(), timeout)
}

async fn meet(
    (caller, answerer): (&Node, &Node),
    (near, far): (DuplexStream, DuplexStream),
) -> (Result<Link, Error>, Result<Link, Error>) {
    let calling = caller.open(near, "answerer:1", Purpose::KvTransfer);
    let (called, answered) = tokio::join!(calling, answerer.accept(far, "caller:1"));
    let link = |(purpose, link)| {
        assert_eq!(purpose, Purpose::KvTransfer);
        link
    };
    (called, answered.map(link))
}

async fn link_over(streams: (DuplexStream, DuplexStream), timeout: Duration) -> (Link, Link) {
    let (near, far) = meet((&node(SECRET, timeout), &node(SECRET, timeout)), streams).await;
    (near.unwrap(), far.unwrap())
}

/// Both ends of a link in memory: the caller's, then the answerer's.
pub async fn pair() -> (Link, Link) {
    link_over(io::duplex(1 << 16), LONG).await
}

/// A connection on which each byte from the caller, with its offset, passes through `alter`.
fn tampered(
    mut alter: impl FnMut(usize, u8) -> Option<u8> + Send + 'static,
) -> (DuplexStream, DuplexStream) {
    let ((near, near_tap), (far_tap, far)) = (io::duplex(1 << 16), io::duplex(1 << 16));
    let ((mut from_near, mut to_near), (mut from_far, mut to_far)) =
        (io::split(near_tap), io::split(far_tap));
    tokio::spawn(async move { io::copy(&mut from_far, &mut to_near).await });
    tokio::spawn(async move {
        for offset in 0.. {
            let byte = alter(offset, from_near.read_u8().await?);
            to_far.write_all(byte.as_slice()).await?;
        }
        io::Result::Ok(())
    });
    (near, far)
}

#[tokio::test]
async fn frames_arrive_in_order_and_outlive_their_sender() {
    let (near, mut far) = pair().await;
    let payload: Vec<u8> = (0..300_000u32).map(|i| (i % 251) as u8).collect();
    near.sender.send(&f32::NEG_INFINITY);
    near.sender.send_with(&2.5f32, Arc::new(payload.clone()));
    drop(near);
    assert_eq!(far.receiver.recv().await, Ok((f32::NEG_INFINITY, vec![])));
    assert_eq!(far.receiver.recv().await, Ok((2.5f32, payload)));
    assert_eq!(far.receiver.recv::<f32>().await, Err(Error::Closed));
}

#[tokio::test]
async fn peers_with_different_secrets_both_say_so() {
    let nodes = (&*node(SECRET, LONG), &*node("another sixteen bytes", LONG));
    let (near, far) = meet(nodes, io::duplex(1 << 10)).await;
    assert_eq!((near.err(), far.err()), (Some(Error::Secret), Some(Error::Secret)));
}

#[tokio::test]
async fn a_peer_of_another_version_is_named_and_told_ours() {
    let (mut near, far) = io::duplex(1 << 10);
    near.write_all(b"weir\x07\0\0\0").await.unwrap();
    assert_eq!(node(SECRET, LONG).accept(far, "").await.err(), Some(Error::Version(7)));
    assert_eq!(near.read_u32().await.unwrap().to_be_bytes(), *b"weir");
    assert_eq!(near.read_u32_le().await.unwrap(), VERSION);
}

#[tokio::test]
async fn a_flipped_bit_anywhere_in_a_frame_ends_the_link_and_delivers_nothing() {
    let frame_bytes = 8 + 32 + 1 + 3 + 32;
    for at in 0..=frame_bytes {
        let flip = move |offset, byte| Some(byte ^ u8::from(offset == HANDSHAKE_BYTES + at));
        let (near, mut far) = link_over(tampered(flip), LONG).await;
        near.sender.send_with(&7u8, Arc::new(vec![1, 2, 3]));
        let expected =
            if at < frame_bytes { Err(Error::Corrupt) } else { Ok((7u8, vec![1, 2, 3])) };
        assert_eq!(far.receiver.recv().await, expected, "byte {at}");
    }
}

#[tokio::test]
async fn a_lost_frame_is_noticed_at_the_next() {
    let first_frame = HANDSHAKE_BYTES..HANDSHAKE_BYTES + 8 + 32 + 1 + 32;
    let lose = move |offset, byte| (!first_frame.contains(&offset)).then_some(byte);
    let (near, mut far) = link_over(tampered(lose), LONG).await;
    near.sender.send(&1u8);
    near.sender.send(&2u8);
    assert_eq!(far.receiver.recv::<u8>().await, Err(Error::Corrupt));
}

#[tokio::test]
async fn heartbeats_keep_an_idle_link_and_silence_ends_one() {
    let timeout = Duration::from_millis(500);
    let (near, mut far) = link_over(io::duplex(1 << 10), timeout).await;
    let mute = |offset, byte| (offset < HANDSHAKE_BYTES).then_some(byte);
    let (_muted, mut deafened) = link_over(tampered(mute), timeout).await;
    sleep(2 * timeout).await;
    near.sender.send(&1u8);
    assert_eq!(far.receiver.recv().await, Ok((1u8, vec![])));
    assert_eq!(deafened.receiver.recv::<u8>().await, Err(Error::Silent(timeout)));
}

#[tokio::test]
async fn oversized_malformed_and_unread_frames_end_the_link() {
    let (mut near, _far) = pair().await;
    near.sender.send_with(&0u8, Arc::new(vec![0; MAX_PART_BYTES + 1]));
    assert_eq!(near.receiver.recv::<u8>().await, Err(Error::TooLarge(MAX_PART_BYTES + 1)));

    let (mut near, mut far) = pair().await;
    near.sender.send(&"text");
    assert!(matches!(far.receiver.recv::<u8>().await, Err(Error::Malformed(_))));
    assert_eq!(near.receiver.recv::<u8>().await, Err(Error::Closed));

    let (mut near, _far) = pair().await;
    let payload = Arc::new(vec![0; 1 << 20]);
    (0..600).for_each(|_| near.sender.send_with(&0u8, payload.clone()));
    assert!(!near.sender.has_room());
    near.sender.room().await;
    assert_eq!(near.receiver.recv::<u8>().await, Err(Error::Backlog));
}

#[test]
fn only_listed_addresses_are_allowed() {
    let listed = ["10.1.0.0/16", "Prefill.example", "192.0.2.1:8998", "2001:db8::1"];
    let list = AllowList { listed: listed.map(|text| text.parse().unwrap()).into(), folder: None };
    let allows = |url: &str| list.allows(&url.parse().unwrap());
    for url in ["http://10.1.2.3:1/", "prefill.example:2", "192.0.2.1:8998", "[2001:db8::1]:3"] {
        assert!(allows(url), "{url}");
    }
    for url in ["10.2.0.1:1", "10.1.0.1.example:1", "192.0.2.1:8999", "localhost:8998"] {
        assert!(!allows(url), "{url}");
    }
    for url in ["https://a:1", "http://a", "a:0", "http://a:1/v1", "a\r\nb:1", "u@a:1", ":1"] {
        assert!(url.parse::<Address>().is_err(), "{url}");
    }
}

#[test]
fn a_users_own_worker_is_allowed_only_while_it_lives() {
    let dir = tempfile::tempdir().unwrap();
    let folder = Folder::open(dir.path().join("weir")).unwrap();
    let list = AllowList { listed: vec![], folder: Some(folder.clone()) };
    let allows = |url: &str| list.allows(&url.parse().unwrap());
    let announcement = folder.announce(&SocketAddr::from(([0, 0, 0, 0], 4000)).into()).unwrap();
    assert!(allows("localhost:4000") && allows("127.0.0.1:4000"));
    assert!(!allows("127.0.0.1:4001") && !allows("127.0.0.2:4000"));
    drop(announcement);
    assert!(!allows("localhost:4000"));
}

#[cfg(unix)]
#[tokio::test]
async fn the_generated_secret_is_shared_and_private() {
    use std::{fs, os::unix::fs::PermissionsExt};
    let dir = tempfile::tempdir().unwrap();
    let path = dir.path().join("weir");
    let from = |path| Node::new(Folder::open(path).unwrap().secret().unwrap(), LONG);
    let (one, same) = (from(path.clone()), from(path.clone()));
    let link = meet((&one, &same), io::duplex(1 << 10)).await.0.unwrap();
    assert_eq!(link.peer.incarnation, same.incarnation);
    assert!(meet((&one, &from(dir.path().join("other"))), io::duplex(1 << 10)).await.0.is_err());

    let mode = fs::metadata(path.join("secret-v1")).unwrap().permissions().mode();
    assert_eq!(mode & 0o777, 0o600);
    fs::set_permissions(&path, fs::Permissions::from_mode(0o755)).unwrap();
    assert!(format!("{:#}", Folder::open(path).err().unwrap()).contains("mode 700"));
}

#[tokio::test]
async fn a_stored_secret_of_version_1_is_still_the_same_secret() {
    let dir = tempfile::tempdir().unwrap();
    let folder = Folder::open(dir.path().join("peers")).unwrap();
    let stored = include_bytes!("../../tests/data/stored/secret-v1");
    std::fs::write(dir.path().join("peers/secret-v1"), stored).unwrap();
    let (from_file, told) =
        (Node::new(folder.secret().unwrap(), LONG), node(&"0123456789abcdef".repeat(4), LONG));
    assert!(meet((&from_file, &told), io::duplex(1 << 10)).await.0.is_ok());
}
