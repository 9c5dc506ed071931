//! Passes to the transport each connection that asks for a link. They authenticate on it, not here.

use std::net::SocketAddr;

use hyper::upgrade::{OnUpgrade, Upgraded};
use hyper_util::rt::TokioIo;
use warp::{
    http::{HeaderMap, HeaderValue, StatusCode, header},
    reply::Response,
};

use super::Server;
use crate::{
    api::error::{ApiError, Kind},
    transport,
};

pub type LinkHandler = Box<dyn Fn(TokioIo<Upgraded>, SocketAddr) + Send + Sync>;

pub fn is_asked(path: &str, headers: &HeaderMap) -> bool {
    path == transport::PATH
        && headers.get(header::UPGRADE).is_some_and(|name| name == transport::PROTOCOL)
}

impl Server {
    /// Makes this server a worker. Call it before [`Server::start_serving`].
    pub fn accept_links(&self, handler: LinkHandler) {
        assert!(self.link_handler.set(handler.into()).is_ok(), "a server has one link handler");
    }

    pub(super) fn upgrade(
        &self,
        upgrade: OnUpgrade,
        from: SocketAddr,
    ) -> Result<Response, ApiError> {
        self.service()?;
        let no_worker = || ApiError::new(Kind::NotFound, "This server is not a worker.");
        let handler = self.link_handler.get().ok_or_else(no_worker)?.clone();
        tokio::spawn(async move { upgrade.await.map(|io| handler(TokioIo::new(io), from)) });
        let mut response = Response::default();
        *response.status_mut() = StatusCode::SWITCHING_PROTOCOLS;
        response.headers_mut().extend([
            (header::CONNECTION, HeaderValue::from_static("upgrade")),
            (header::UPGRADE, HeaderValue::from_static(transport::PROTOCOL)),
        ]);
        Ok(response)
    }
}
