//! The signals that a server acts on.

use std::io::{self, IsTerminal};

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

/// Has this process stop as if it had been asked to.
pub fn stop_self() {
    // SAFETY: `raise` touches no memory.
    unsafe { libc::raise(libc::SIGTERM) };
}

/// What a SIGHUP means.
#[derive(PartialEq)]
pub enum Hangup {
    /// Someone has sent it, to have files reread or the workers replaced.
    Sent,
    TerminalClosed,
}

/// SIGHUP, where there is such a thing.
pub struct Hangups {
    #[cfg(unix)]
    signal: tokio::signal::unix::Signal,
    had_terminal: bool,
}

impl Hangups {
    pub fn new() -> io::Result<Self> {
        Ok(Self {
            #[cfg(unix)]
            signal: tokio::signal::unix::signal(tokio::signal::unix::SignalKind::hangup())?,
            had_terminal: io::stderr().is_terminal(),
        })
    }

    pub async fn next(&mut self) -> Hangup {
        #[cfg(unix)]
        self.signal.recv().await;
        #[cfg(not(unix))]
        std::future::pending::<()>().await;
        // A terminal that has hung up no longer answers as one.
        match self.had_terminal && !io::stderr().is_terminal() {
            true => Hangup::TerminalClosed,
            false => Hangup::Sent,
        }
    }
}
