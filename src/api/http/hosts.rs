//! The names by which the server may be called.
//!
//! A foreign page can point its own name at 127.0.0.1 (DNS rebinding), and is then of the same
//! origin as the server. Only the `Host` of its requests gives it away.

use std::net::IpAddr;

use warp::http::{HeaderMap, header, uri::Authority};

use crate::{
    api::error::{ApiError, Kind},
    config::HttpConfig,
};

/// No one else can own these. By the last, a container calls its host's loopback.
const LOCAL_NAMES: [&str; 3] = ["localhost", "*.localhost", "host.docker.internal"];

#[derive(Clone)]
pub struct Hosts {
    /// In lower case. `*` stands for any start.
    names: Vec<String>,
    are_listed: bool,
}

impl Hosts {
    pub fn new(http: &HttpConfig) -> Self {
        let own = [http.host.clone(), crate::telemetry::host_name()];
        let names = own.iter().chain(&http.allowed_hosts).map(String::as_str).chain(LOCAL_NAMES);
        Self {
            names: names.filter_map(name_in).collect(),
            are_listed: !http.allowed_hosts.is_empty(),
        }
    }

    /// A server on another address than loopback takes any name, unless the operator lists some.
    pub fn check(&self, headers: &HeaderMap, is_on_loopback: bool) -> Result<(), ApiError> {
        // A browser always sends one.
        let Some(host) = headers.get(header::HOST) else { return Ok(()) };
        let is_allowed = |name: String| {
            let ip = name.trim_matches(['[', ']']).parse().map(|ip: IpAddr| ip.to_canonical());
            let matches = |pattern: &String| match pattern.strip_prefix('*') {
                Some(end) => name.ends_with(end),
                None => name == *pattern,
            };
            ip.is_ok_and(|ip| !is_on_loopback || ip.is_loopback() || ip.is_unspecified())
                || self.names.iter().any(matches)
        };
        if !(is_on_loopback || self.are_listed)
            || host.to_str().ok().and_then(name_in).is_some_and(is_allowed)
        {
            return Ok(());
        }
        let message = "The server does not answer to this `Host`: see --allowed-hosts.";
        Err(ApiError::new(Kind::Forbidden, message))
    }
}

/// Without a port, which a tunnel or a proxy may change.
fn name_in(authority: &str) -> Option<String> {
    let authority: Authority = authority.parse().ok()?;
    Some(authority.host().trim_end_matches('.').to_ascii_lowercase())
}
