//! What a server needs from the operating system: sockets, threads and its supervisor.

use std::{
    io::{self, Write},
    net::SocketAddr,
    time::Duration,
};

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

/// The line by which a worker tells its supervisor that its start-up advances.
pub const PROGRESS_LINE: &str = "weir: starting";

/// Each report begins a new line, since a library may have left one unfinished.
pub fn report_progress() -> io::Result<()> {
    io::stdout().write_all(format!("\n{PROGRESS_LINE}\n").as_bytes())
}

/// Tells the supervisor where this worker serves.
pub fn report_address(address: SocketAddr) -> io::Result<()> {
    io::stdout().write_all(format!("\nhttp://{address}\n").as_bytes())
}

/// Ends the process when the supervisor's end of standard input closes, however it has died.
pub fn follow_supervisor() {
    std::thread::spawn(|| {
        _ = io::copy(&mut io::stdin(), &mut io::sink());
        // SAFETY: it takes no pointer. Unlike `exit`, it runs no driver's handler, which would wait
        // for a GPU that hangs.
        unsafe { libc::_exit(1) }
    });
}

pub fn block_on(server: impl Future<Output = anyhow::Result<()>>) -> anyhow::Result<()> {
    let runtime = tokio::runtime::Runtime::new()?;
    let result = runtime.block_on(server);
    // A download or a load may still be running, and nothing needs its result.
    runtime.shutdown_background();
    result
}

/// Polls a condition of start-up or shutdown, where a few milliseconds do not matter.
pub async fn until(condition: impl Fn() -> bool) {
    while !condition() {
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
}
