//! Accepts connections, up to a bound, shares them among the serving threads, and does their TLS handshakes with
//! whatever certificate is current.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::{TcpListener, TcpStream};
use tokio::runtime::Handle;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsAcceptor;
use tonic::transport::server::Connected;

use super::outbox::Gathering;
use crate::node::Node;

const MAX_CONNECTIONS: usize = 4096;
/// How long a new connection has to finish its handshake and send something.
const GREETING_TIME: Duration = Duration::from_secs(10);

pub struct Connection {
    io: Pin<Box<dyn Io>>,
}

/// The way to one serving thread.
pub struct Lane {
    runtime: Handle,
    connections: mpsc::Sender<io::Result<Connection>>,
    /// Each of its connections holds a clone.
    load: Arc<()>,
}

trait Io: AsyncRead + AsyncWrite + Send {}
impl<T: AsyncRead + AsyncWrite + Send> Io for T {}

impl Lane {
    pub fn new(runtime: Handle) -> (Lane, mpsc::Receiver<io::Result<Connection>>) {
        let (connections, receiver) = mpsc::channel(64);
        (Lane { runtime, connections, load: Arc::default() }, receiver)
    }
}

/// Gives each new connection to the lane that has the fewest. It never ends; dropping it closes the listener.
pub async fn accept(node: Arc<Node>, listener: TcpListener, lanes: &[Lane]) {
    let room = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    while let Some(lane) = lanes.iter().min_by_key(|lane| Arc::strong_count(&lane.load)) {
        let socket = match listener.accept().await.and_then(|(socket, _)| socket.into_std()) {
            Ok(socket) => socket,
            Err(error) => {
                tracing::warn!(%error, "cannot accept a connection");
                sleep(Duration::from_millis(100)).await;
                continue;
            }
        };
        // Past the bound a connection is closed at once, so that its client tries another server.
        let Ok(permit) = room.clone().try_acquire_owned() else { continue };
        let (connections, tls) = (lane.connections.clone(), node.setup().tls.clone().map(TlsAcceptor::from));
        let greeting = greet(socket, tls, (permit, lane.load.clone()));
        lane.runtime.spawn(async move {
            match timeout(GREETING_TIME, greeting).await.map_err(io::Error::from).flatten() {
                Ok(io) => drop(connections.send(Ok(Connection { io })).await),
                Err(error) => tracing::debug!(%error, "a handshake failed"),
            }
        });
    }
}

async fn greet(
    socket: std::net::TcpStream,
    tls: Option<TlsAcceptor>,
    held: (OwnedSemaphorePermit, Arc<()>),
) -> io::Result<Pin<Box<dyn Io>>> {
    let socket = TcpStream::from_std(socket)?;
    socket.set_nodelay(true)?;
    socket.peek(&mut [0]).await?;
    let socket = Gathering::new(socket, held);
    Ok(match tls {
        Some(tls) => Box::pin(tls.accept(socket).await?),
        None => Box::pin(socket),
    })
}

impl Connected for Connection {
    type ConnectInfo = ();

    fn connect_info(&self) {}
}

impl AsyncRead for Connection {
    fn poll_read(mut self: Pin<&mut Self>, context: &mut Context, buffer: &mut ReadBuf) -> Poll<io::Result<()>> {
        self.io.as_mut().poll_read(context, buffer)
    }
}

impl AsyncWrite for Connection {
    fn poll_write(mut self: Pin<&mut Self>, context: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.io.as_mut().poll_write(context, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        slices: &[io::IoSlice],
    ) -> Poll<io::Result<usize>> {
        self.io.as_mut().poll_write_vectored(context, slices)
    }

    fn is_write_vectored(&self) -> bool {
        self.io.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        self.io.as_mut().poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        self.io.as_mut().poll_shutdown(context)
    }
}
