//! Ctrl-C in the commands that are not servers: one line, and then the end that a shell expects.

use std::sync::atomic::{AtomicBool, Ordering};

static IS_AWAITED: AtomicBool = AtomicBool::new(false);

/// While this lives, the first Ctrl-C is left to its holder. A second ends the process.
pub struct Catch(());

impl Catch {
    pub fn new() -> Self {
        IS_AWAITED.store(true, Ordering::SeqCst);
        Self(())
    }

    pub fn has_caught(&self) -> bool {
        !IS_AWAITED.load(Ordering::SeqCst)
    }
}

impl Drop for Catch {
    fn drop(&mut self) {
        IS_AWAITED.store(false, Ordering::SeqCst);
    }
}

#[cfg(unix)]
pub fn handle() {
    extern "C" fn interrupted(signal: libc::c_int) {
        if IS_AWAITED.swap(false, Ordering::SeqCst) {
            return;
        }
        let line = "\ninterrupted\n";
        // SAFETY: all three calls are allowed in a signal handler, and `line` is static.
        unsafe {
            libc::write(libc::STDERR_FILENO, line.as_ptr().cast(), line.len());
            // A script stops only if its command dies of the signal.
            libc::signal(signal, libc::SIG_DFL);
            libc::raise(signal);
        }
    }
    let handler = interrupted as extern "C" fn(libc::c_int) as libc::sighandler_t;
    // SAFETY: the handler touches only an atomic, and makes only the calls above.
    unsafe {
        // A script's background job is started deaf to Ctrl-C, and must stay so.
        if libc::signal(libc::SIGINT, handler) == libc::SIG_IGN {
            libc::signal(libc::SIGINT, libc::SIG_IGN);
        }
    }
}

#[cfg(not(unix))]
pub fn handle() {}
