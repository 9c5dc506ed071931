//! SIGHUP has a server read its keys file and its certificate again.

use std::{io, sync::Arc};

use tokio::task::spawn_blocking;

use super::signals::{Hangup, Hangups};
use crate::{api::Server, config::HttpConfig};

/// Rereads at each SIGHUP from now on, if there is anything to reread. That signal then no longer
/// ends the process, so `on_close` is called if it comes because the terminal has closed.
pub fn on_hangups(server: &Arc<Server>, http: &HttpConfig, on_close: fn()) -> io::Result<()> {
    let (has_keys, has_certificate) = (http.api_keys_file.is_some(), http.ssl_certfile.is_some());
    if !has_keys && !has_certificate {
        return Ok(());
    }
    let (mut hangups, server) = (Hangups::new()?, server.clone());
    let reread = move || {
        if has_keys {
            match server.reread_keys() {
                Ok(count) => tracing::info!("reread the keys file: the keys now number {count}"),
                Err(why) => tracing::error!("the keys stay as they were: {why:#}"),
            }
        }
        if has_certificate {
            match server.reread_certificate() {
                Ok(()) => tracing::info!("reread the certificate"),
                Err(why) => tracing::error!("the certificate stays as it was: {why:#}"),
            }
        }
    };
    tokio::spawn(async move {
        while hangups.next().await == Hangup::Sent {
            _ = spawn_blocking(reread.clone()).await;
        }
        on_close();
    });
    Ok(())
}
