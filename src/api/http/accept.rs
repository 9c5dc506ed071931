//! The accept loop. `warp::serve` sets neither `TCP_NODELAY`, nor timeouts, nor a limit on
//! connections.

use std::{net::SocketAddr, pin::pin, sync::Arc, time::Duration};

use hyper::{
    server::conn::http1,
    service::{Service, service_fn},
};
use hyper_util::{
    rt::{TokioIo, TokioTimer},
    service::TowerToHyperService,
};
use tokio::{
    io::AsyncWriteExt,
    net::{TcpListener, TcpStream},
    sync::{Semaphore, watch},
    time::{sleep, timeout},
};
use tokio_io_timeout::TimeoutWriter;

use super::{Remote, Server};
use crate::api::error::{ApiError, Kind, Shape};

/// The most bytes in a request's line and headers.
const MAX_HEAD_BYTES: usize = 64 << 10;

/// How many connections over the limit may be receiving their refusal at once.
const MAX_REFUSALS: usize = 256;

impl Server {
    /// Accepts connections until `stop`, and then waits for the requests in flight.
    pub async fn listen(self: Arc<Self>, listener: TcpListener, stop: impl Future<Output = ()>) {
        let service = TowerToHyperService::new(warp::service(self.clone().filter()));
        let mut http = http1::Builder::new();
        http.timer(TokioTimer::new())
            .header_read_timeout(self.guards.header_timeout)
            .max_buf_size(MAX_HEAD_BYTES);
        let places = Arc::new(Semaphore::new(self.guards.max_connections));
        let refusals = Arc::new(Semaphore::new(MAX_REFUSALS));
        // Each connection holds a receiver.
        let stopping = watch::Sender::new(());
        tokio::pin!(stop);
        loop {
            let (socket, from) = tokio::select! {
                socket = accept(&listener) => socket,
                () = &mut stop => break,
            };
            if let Ok(place) = places.clone().try_acquire_owned() {
                let (service, mut stopping) = (service.clone(), stopping.subscribe());
                let service = service_fn(move |mut request| {
                    request.extensions_mut().insert(Remote(from));
                    service.call(request)
                });
                let mut socket = TimeoutWriter::new(socket);
                socket.set_timeout(Some(self.guards.write_timeout));
                let connection = http.serve_connection(TokioIo::new(Box::pin(socket)), service);
                tokio::spawn(async move {
                    let mut connection = pin!(connection.with_upgrades());
                    tokio::select! {
                        _ = connection.as_mut() => return,
                        _ = stopping.changed() => connection.as_mut().graceful_shutdown(),
                    }
                    drop((connection.await, place));
                });
            } else if let Ok(place) = refusals.clone().try_acquire_owned() {
                tokio::spawn(async {
                    (timeout(Duration::from_secs(1), refuse(socket)).await, place)
                });
            }
        }
        drop(listener);
        stopping.send_replace(());
        stopping.closed().await;
    }
}

async fn accept(listener: &TcpListener) -> (TcpStream, SocketAddr) {
    loop {
        match listener.accept().await {
            // Failing to set it means that the peer has gone, which the first read will show.
            Ok((socket, from)) => {
                _ = socket.set_nodelay(true);
                return (socket, from);
            }
            // This is usually a temporary lack of file descriptors.
            Err(error) => {
                tracing::warn!("cannot accept a connection: {error}");
                sleep(Duration::from_millis(500)).await;
            }
        }
    }
}

async fn refuse(mut socket: TcpStream) -> std::io::Result<u64> {
    let error = ApiError::new(Kind::Unavailable, "The server has too many connections.");
    let body = error.body(Shape::Chat).to_string();
    let response = format!(
        "HTTP/1.1 503 Service Unavailable\r\nretry-after: 1\r\nconnection: close\r\n\
         content-type: application/json\r\ncontent-length: {}\r\n\r\n{body}",
        body.len(),
    );
    socket.write_all(response.as_bytes()).await?;
    // Closing with the request unread would reset the connection, and could lose the reply.
    tokio::io::copy(&mut socket, &mut tokio::io::sink()).await
}
