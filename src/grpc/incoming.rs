//! Accepts connections, up to a bound, and does their TLS handshakes with whatever certificate is current.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsAcceptor;
use tokio_stream::Stream;
use tokio_stream::wrappers::ReceiverStream;
use tonic::transport::server::Connected;

use crate::node::Node;

const MAX_CONNECTIONS: usize = 4096;
/// How long a new connection has to finish its handshake and send something.
const GREETING_TIME: Duration = Duration::from_secs(10);

pub struct Connection {
    io: Pin<Box<dyn Io>>,
    _permit: OwnedSemaphorePermit,
}

trait Io: AsyncRead + AsyncWrite + Send {}
impl<T: AsyncRead + AsyncWrite + Send> Io for T {}

/// The listener is closed when the stream is dropped.
pub fn incoming(node: Arc<Node>, listener: TcpListener) -> impl Stream<Item = io::Result<Connection>> {
    let (sender, receiver) = mpsc::channel(64);
    let room = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    let closed = sender.clone();
    let accept = async move {
        loop {
            let socket = match listener.accept().await {
                Ok((socket, _)) => socket,
                Err(error) => {
                    tracing::warn!(%error, "cannot accept a connection");
                    sleep(Duration::from_millis(100)).await;
                    continue;
                }
            };
            // Past the bound a connection is closed at once, so that its client tries another server.
            let Ok(permit) = room.clone().try_acquire_owned() else { continue };
            let (sender, tls) = (sender.clone(), node.setup().tls.clone().map(TlsAcceptor::from));
            tokio::spawn(async move {
                match timeout(GREETING_TIME, greet(socket, tls)).await.map_err(io::Error::from).flatten() {
                    Ok(io) => drop(sender.send(Ok(Connection { io, _permit: permit })).await),
                    Err(error) => tracing::debug!(%error, "a handshake failed"),
                }
            });
        }
    };
    tokio::spawn(async move {
        tokio::select! {
            () = accept => {}
            () = closed.closed() => {}
        }
    });
    ReceiverStream::new(receiver)
}

async fn greet(socket: TcpStream, tls: Option<TlsAcceptor>) -> io::Result<Pin<Box<dyn Io>>> {
    socket.set_nodelay(true)?;
    socket.peek(&mut [0]).await?;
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
