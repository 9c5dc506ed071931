//! The limit on connections. It counts only those that the server works for, since the others can
//! be closed to make room.

use std::{
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
};

use hyper::body::{Body, Frame, SizeHint};
use tokio::sync::OwnedSemaphorePermit;
use warp::http::Response;

use super::{Server, accept::Remote, pool::Lease};
use crate::api::error::{ApiError, Kind};

/// While it exists, the server works for a connection, and does not close it to make room.
pub struct Busy {
    place: Arc<Lease>,
    _permit: OwnedSemaphorePermit,
}

impl Drop for Busy {
    fn drop(&mut self) {
        self.place.wait();
    }
}

impl Server {
    /// Counts the connection of a request that has wholly arrived against the limit.
    pub(super) fn occupy(&self, remote: &Remote) -> Result<Busy, ApiError> {
        let permit = self.busy.clone().try_acquire_owned().ok().filter(|_| remote.place.keep());
        let full = || ApiError::new(Kind::Unavailable, "The server has too many connections.");
        Ok(Busy { _permit: permit.ok_or_else(full)?, place: remote.place.clone() })
    }
}

/// A reply's body, which keeps its connection busy.
pub struct Sending<B> {
    body: B,
    _busy: Option<Arc<Busy>>,
}

/// Moves a [`Busy`] from the response's extensions, which go with its head, to its body.
pub fn until_sent<B>(mut response: Response<B>) -> Response<Sending<B>> {
    let busy: Option<Option<Arc<Busy>>> = response.extensions_mut().remove();
    response.map(|body| Sending { body, _busy: busy.flatten() })
}

impl<B: Body + Unpin> Body for Sending<B> {
    type Data = B::Data;
    type Error = B::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<B::Data>, B::Error>>> {
        Pin::new(&mut self.body).poll_frame(context)
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}
