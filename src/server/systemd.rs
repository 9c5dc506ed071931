//! What a service of `Type=notify` tells systemd. Without its socket, nothing is sent.

use std::{sync::Arc, time::Duration};

use crate::request::Generate;

/// Says that the server is ready, and from then on feeds the watchdog, if there is one.
///
/// A stuck device is left to the engine's own watchdog, which can name the work. systemd's catches
/// what that cannot: a process that no longer runs its tasks, or that hangs on its way out.
pub fn ready(server: Arc<dyn Generate>) {
    #[cfg(unix)]
    {
        use sd_notify::NotifyState;
        notify(NotifyState::Ready);
        let Some(time_limit) = sd_notify::watchdog_enabled() else { return };
        let server = Arc::downgrade(&server);
        tokio::spawn(async move {
            // The status takes the lock that requests need, so a deadlock there is noticed too.
            while server.upgrade().map(|server| server.status()).is_some() {
                notify(NotifyState::Watchdog);
                tokio::time::sleep(time_limit / 3).await;
            }
        });
    }
    #[cfg(not(unix))]
    drop(server);
}

/// Keeps `TimeoutStartSec` from ending a start that advances. If it stops, its own watchdog, whose
/// limit is `timeout`, has a minute in hand to say where.
pub fn extend_start(timeout: Duration) {
    let micros = timeout.saturating_add(Duration::from_secs(60)).as_micros();
    #[cfg(unix)]
    notify(sd_notify::NotifyState::ExtendTimeoutUsec(micros.try_into().unwrap_or(u32::MAX)));
    #[cfg(not(unix))]
    let _ = micros;
}

pub fn stopping() {
    #[cfg(unix)]
    notify(sd_notify::NotifyState::Stopping);
}

#[cfg(unix)]
fn notify(state: sd_notify::NotifyState) {
    if let Err(error) = sd_notify::notify(&[state]) {
        tracing::warn!("cannot notify systemd: {error}");
    }
}
