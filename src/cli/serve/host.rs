//! What a server needs from the operating system: a socket, descriptors and signals.

use std::io;

use anyhow::Context;
use tokio::net::{TcpListener, TcpSocket, lookup_host};

/// A burst of connections waits here instead of being dropped and retried a second later.
const BACKLOG: u32 = 4096;

pub async fn listen(host: &str, port: u16) -> anyhow::Result<TcpListener> {
    raise_descriptor_limit();
    let bind = async {
        let addresses = lookup_host((host.trim_matches(['[', ']']), port)).await?;
        // `localhost` often names both families, and clients try IPv4 more surely.
        let address =
            addresses.min_by_key(|address| address.is_ipv6()).ok_or(io::ErrorKind::NotFound)?;
        let socket = if address.is_ipv6() { TcpSocket::new_v6() } else { TcpSocket::new_v4() }?;
        // On Windows this would let two servers share the port.
        socket.set_reuseaddr(cfg!(unix))?;
        socket.bind(address)?;
        socket.listen(BACKLOG)
    };
    bind.await.with_context(|| format!("cannot listen on {host}:{port} (see --host and --port)"))
}

/// The usual soft limit of 1,024 is below the limit on connections.
fn raise_descriptor_limit() {
    #[cfg(unix)]
    {
        let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
        // SAFETY: both calls only access `limit`, which outlives them. Failure changes nothing.
        unsafe {
            if libc::getrlimit(libc::RLIMIT_NOFILE, &mut limit) == 0 {
                limit.rlim_cur = limit.rlim_max;
                libc::setrlimit(libc::RLIMIT_NOFILE, &limit);
            }
        }
    }
}

/// Requests to stop: Ctrl-C and SIGTERM. None is missed once this exists.
pub struct StopSignals {
    #[cfg(unix)]
    signals: [tokio::signal::unix::Signal; 2],
}

#[cfg(unix)]
impl StopSignals {
    pub fn new() -> io::Result<Self> {
        use tokio::signal::unix::{SignalKind, signal};
        Ok(Self { signals: [signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?] })
    }

    pub async fn next(&mut self) {
        let [interrupt, terminate] = &mut self.signals;
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
    }
}

#[cfg(not(unix))]
impl StopSignals {
    pub fn new() -> io::Result<Self> {
        Ok(Self {})
    }

    pub async fn next(&mut self) {
        _ = tokio::signal::ctrl_c().await;
    }
}
