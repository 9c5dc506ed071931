//! The flags of the commands that talk to a running server.

use std::time::Duration;

use clap::Args;

use crate::loadgen::endpoint::{Endpoint, Untrusted};

pub const USUAL_URL: &str = "http://127.0.0.1:30000";

#[derive(Args)]
pub struct EndpointFlags {
    /// The server
    #[arg(default_value = USUAL_URL, env = "WEIR_URL")]
    url: String,

    /// The server's key, if it has one
    #[arg(long, value_name = "KEY", env = "WEIR_API_KEY", hide_env_values = true)]
    api_key: Option<String>,

    /// Take any TLS certificate, such as a self-signed one
    #[arg(long)]
    insecure: bool,
}

impl EndpointFlags {
    pub fn client(&self, timeout: Option<Duration>) -> Endpoint {
        // The server reads the same variable, and takes a key from each of its lines.
        let key = self.api_key.as_deref().and_then(|keys| keys.trim().lines().next());
        Endpoint::new(&self.url, key, timeout, !self.insecure)
    }
}

/// What to add to `error`, if one of these flags can help.
pub fn advice(error: &anyhow::Error) -> &'static str {
    match error.chain().find(|cause| cause.is::<Untrusted>()) {
        // What `openssl req -x509` makes by default. Trusting it would not help.
        Some(cause) if cause.to_string().contains("CaUsedAsEndEntity") => {
            " (pass --insecure, or give the server a certificate that says CA:FALSE)"
        }
        Some(_) => " (name its authority in SSL_CERT_FILE, or pass --insecure)",
        None => "",
    }
}
