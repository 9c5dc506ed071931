//! Workers' addresses, and which of them a request may name.

use std::{
    fmt,
    net::{IpAddr, Ipv4Addr, SocketAddr},
    str::FromStr,
};

use ipnet::IpNet;

use super::Folder;

/// A host and a port. It prints in the form that [`super::Node::connect`] takes.
#[derive(Clone, Debug, Eq)]
pub struct Address {
    /// As the operator wrote it. A link is the same under either, since it has its own TLS.
    scheme: &'static str,
    host: Host,
    port: u16,
}

impl PartialEq for Address {
    fn eq(&self, other: &Self) -> bool {
        (&self.host, self.port) == (&other.host, other.port)
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
enum Host {
    Ip(IpAddr),
    Name(String),
}

impl FromStr for Host {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let name = text.to_ascii_lowercase();
        let in_name = |c: char| c.is_ascii_alphanumeric() || "-._".contains(c);
        match name.trim_matches(['[', ']']).parse::<IpAddr>() {
            Ok(ip) => Ok(ip.into()),
            _ if name == "localhost" => Ok(Self::Ip(Ipv4Addr::LOCALHOST.into())),
            _ if (1..=253).contains(&name.len()) && name.chars().all(in_name) => {
                Ok(Self::Name(name))
            }
            _ => Err("the host is neither a name nor an IP address"),
        }
    }
}

impl From<IpAddr> for Host {
    /// A server that listens on every address is reached on the loopback.
    fn from(ip: IpAddr) -> Self {
        Self::Ip(if ip.is_unspecified() { Ipv4Addr::LOCALHOST.into() } else { ip })
    }
}

impl Address {
    pub fn new(host: &str, port: u16) -> Result<Self, &'static str> {
        Ok(Self { scheme: "http", host: host.parse()?, port })
    }

    /// One of the addresses that this name stands for.
    pub fn resolved(&self, to: SocketAddr) -> Self {
        Self { scheme: self.scheme, ..to.into() }
    }

    /// Where the worker serves its API.
    pub fn url(&self) -> String {
        format!("{}://{self}", self.scheme)
    }
}

impl From<SocketAddr> for Address {
    fn from(address: SocketAddr) -> Self {
        Self { scheme: "http", host: address.ip().into(), port: address.port() }
    }
}

impl FromStr for Address {
    type Err = &'static str;

    /// Takes `http://host:port`, `https://host:port` or `host:port`.
    fn from_str(url: &str) -> Result<Self, Self::Err> {
        let expected = "expected a URL such as http://10.0.0.1:30000";
        let (scheme, rest) = url.split_once("://").unwrap_or(("http", url));
        let scheme =
            ["http", "https"].into_iter().find(|&known| known == scheme).ok_or(expected)?;
        let rest = rest.trim_end_matches('/');
        let (host, port) = rest.rsplit_once(':').filter(|_| !rest.contains('/')).ok_or(expected)?;
        let port = port.parse().ok().filter(|&port| port > 0).ok_or(expected)?;
        Ok(Self { scheme, ..Self::new(host, port)? })
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.host {
            Host::Ip(ip) => SocketAddr::new(*ip, self.port).fmt(f),
            Host::Name(name) => write!(f, "{name}:{}", self.port),
        }
    }
}

/// A host, a host and port, or a network.
#[derive(Clone, Debug)]
pub struct Allowed(Pattern);

#[derive(Clone, Debug)]
enum Pattern {
    Host(Host),
    Address(Address),
    Network(IpNet),
}

impl FromStr for Allowed {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let pattern = (text.parse().map(Pattern::Network))
            .or_else(|_| text.parse().map(Pattern::Host))
            .or_else(|_| text.parse().map(Pattern::Address));
        pattern.map(Self).map_err(|_| "expected HOST, HOST:PORT or a network such as 10.0.0.0/8")
    }
}

/// The addresses that a request may make this process dial: those that the operator has listed, and
/// those of the same user's workers on this host.
#[derive(Clone, Debug, Default)]
pub struct AllowList {
    pub listed: Vec<Allowed>,
    pub folder: Option<Folder>,
}

impl AllowList {
    /// No name is resolved, so a request cannot cause even a look-up.
    pub fn allows(&self, address: &Address) -> bool {
        let covers = |Allowed(pattern): &Allowed| match pattern {
            Pattern::Host(host) => *host == address.host,
            Pattern::Address(listed) => listed == address,
            Pattern::Network(net) => matches!(address.host, Host::Ip(ip) if net.contains(&ip)),
        };
        self.listed.iter().any(covers) || self.folder.iter().any(|own| own.has_worker_at(address))
    }
}
