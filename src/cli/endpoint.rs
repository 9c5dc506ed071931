//! The flags of the commands that talk to a running server.

use std::time::Duration;

use clap::Args;

use crate::loadgen::endpoint::Endpoint;

pub const USUAL_URL: &str = "http://127.0.0.1:30000";

#[derive(Args)]
pub struct EndpointFlags {
    /// The server
    #[arg(default_value = USUAL_URL, env = "WEIR_URL")]
    url: String,

    /// The server's key, if it has one
    #[arg(long, value_name = "KEY", env = "WEIR_API_KEY", hide_env_values = true)]
    api_key: Option<String>,
}

impl EndpointFlags {
    pub fn client(&self, timeout: Option<Duration>) -> Endpoint {
        Endpoint::new(&self.url, self.api_key.as_deref(), timeout)
    }
}
