//! Accepts HTTP connections, and bounds their number, their time and the size of their headers.

use std::collections::VecDeque;
use std::error::Error;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use hyper_util::server::conn::auto::Builder;
use hyper_util::service::TowerToHyperService;
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinHandle;
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;

use crate::node::Node;

const MAX_CONNECTIONS: usize = 256;
const MAX_HEADER_BYTES: usize = 32 << 10;
/// How long a client has for each of its first byte, its TLS handshake and its headers.
const HEADER_TIME: Duration = Duration::from_secs(5);
/// A connection carries one request, and its answer must have been read within this time.
const CONNECTION_TIME: Duration = Duration::from_secs(60);
/// The first byte of a TLS handshake, with which no HTTP request starts.
const TLS_HANDSHAKE: u8 = 0x16;

/// Past the bound the oldest connection is closed, not the newest, so that idle ones cannot make a probe fail.
pub async fn serve(node: Arc<Node>, mut listener: TcpListener, routes: Router) -> ! {
    let mut open = VecDeque::<JoinHandle<()>>::new();
    loop {
        let (socket, _) = axum::serve::Listener::accept(&mut listener).await;
        open.retain(|task| !task.is_finished());
        if open.len() >= MAX_CONNECTIONS
            && let Some(oldest) = open.pop_front()
        {
            oldest.abort();
        }
        let answer = timeout(CONNECTION_TIME, answer(node.clone(), socket, routes.clone()));
        open.push_back(tokio::spawn(async move {
            if let Err(error) = answer.await.map_err(Into::into).flatten() {
                tracing::debug!(%error, "an HTTP connection failed");
            }
        }));
    }
}

/// With TLS on, the port speaks it too, since a browser sends an admin's token. Probes and scrapes may stay plain.
async fn answer(node: Arc<Node>, socket: TcpStream, routes: Router) -> Result<(), Box<dyn Error + Send + Sync>> {
    let mut builder = Builder::new(TokioExecutor::new()).http1_only();
    builder.http1().timer(TokioTimer::new()).header_read_timeout(HEADER_TIME);
    builder.http1().max_buf_size(MAX_HEADER_BYTES).keep_alive(false);
    let service = TowerToHyperService::new(routes);
    let mut first = [0];
    timeout(HEADER_TIME, socket.peek(&mut first)).await??;
    let Some(mut tls) = node.setup().tls.clone().filter(|_| first == [TLS_HANDSHAKE]) else {
        return builder.serve_connection(TokioIo::new(socket), service).await;
    };
    Arc::make_mut(&mut tls).alpn_protocols = vec![b"http/1.1".to_vec()];
    let secured = timeout(HEADER_TIME, TlsAcceptor::from(tls).accept(socket)).await??;
    builder.serve_connection(TokioIo::new(secured), service).await
}
