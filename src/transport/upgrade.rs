//! The HTTP request that turns a connection into a link, so that a worker needs no second port.

use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::{Error, Stream};

pub const PATH: &str = "/weir/link";
/// The value of the `Upgrade` header.
pub const PROTOCOL: &str = "weir-link";

const MAX_HEAD_BYTES: usize = 4096;

pub async fn ask(stream: &mut impl Stream, host: &str) -> Result<(), Error> {
    let request = format!(
        "GET {PATH} HTTP/1.1\r\nhost: {host}\r\nconnection: upgrade\r\nupgrade: {PROTOCOL}\r\n\r\n"
    );
    stream.write_all(request.as_bytes()).await?;
    // The caller speaks first on a link, so no bytes can follow the head of the upgrade response.
    let mut head = Vec::with_capacity(MAX_HEAD_BYTES);
    while head.len() < MAX_HEAD_BYTES && !head.windows(4).any(|end| end == b"\r\n\r\n") {
        if stream.read_buf(&mut head).await? == 0 {
            return Err(Error::Closed);
        }
    }
    match head.split(|&byte| byte == b' ').nth(1) {
        Some(b"101") => Ok(()),
        Some(b"503") => Err(Error::Loading),
        _ => Err(Error::Foreign),
    }
}
