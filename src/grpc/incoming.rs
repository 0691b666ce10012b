//! Accepts connections, up to a bound, shares them among the serving threads, and does their TLS handshakes with
//! whatever certificate is current.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

use tokio::net::{TcpListener, TcpStream};
use tokio::runtime::Handle;
use tokio::sync::{Semaphore, oneshot};
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsAcceptor;

use super::accepted;
use super::calls::Services;
use super::socket::{GREETING_TIME, Io};
use crate::system::{cores, wake_promptly};

const MAX_CONNECTIONS: u32 = 4096;

/// Each core has a thread, a runtime and connections of its own, so that calls cross no cores. The threads end when
/// this is dropped.
pub struct Threads {
    lanes: Vec<Lane>,
    connections: Arc<Semaphore>,
}

struct Lane {
    runtime: Handle,
    /// Each of the thread's connections holds a clone, so the strong count says how many it has.
    load: Arc<()>,
    _stop: oneshot::Sender<()>,
}

impl Threads {
    pub fn start() -> io::Result<Threads> {
        let start = |_| {
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
            let (stop, stopped) = oneshot::channel();
            let lane = Lane { runtime: runtime.handle().clone(), load: Arc::default(), _stop: stop };
            std::thread::Builder::new().name("serve".into()).spawn(move || {
                wake_promptly();
                _ = runtime.block_on(stopped);
            })?;
            Ok(lane)
        };
        let lanes = (0..cores()).map(start).collect::<io::Result<_>>()?;
        Ok(Threads { lanes, connections: Arc::new(Semaphore::new(MAX_CONNECTIONS as usize)) })
    }

    /// Gives each new connection to the thread that has the fewest. It never ends; dropping it closes the listener.
    pub async fn accept(&self, services: Arc<Services>, listener: TcpListener, max_age: Duration) {
        loop {
            let socket = match listener.accept().await.and_then(|(socket, _)| socket.into_std()) {
                Ok(socket) => socket,
                Err(error) => {
                    tracing::warn!(%error, "cannot accept a connection");
                    sleep(Duration::from_millis(100)).await;
                    continue;
                }
            };
            // Past the bound a connection is closed at once, so that its client tries another server.
            let Ok(permit) = self.connections.clone().try_acquire_owned() else { continue };
            let Some(lane) = self.lanes.iter().min_by_key(|lane| Arc::strong_count(&lane.load)) else { return };
            let services = services.clone();
            let held = (permit, lane.load.clone());
            // Clients that connected together must not all reconnect together.
            let age = max_age - max_age.mul_f64(fastrand::f64() / 10.0);
            lane.runtime.spawn(async move {
                let tls = services.node.setup().tls.clone().map(TlsAcceptor::from);
                match timeout(GREETING_TIME, greet(socket, tls)).await.map_err(io::Error::from).flatten() {
                    Ok(io) => accepted::serve(io, &services, age).await,
                    Err(error) => tracing::debug!(%error, "a handshake failed"),
                }
                drop(held);
            });
        }
    }

    pub async fn until_all_have_closed(&self) {
        _ = self.connections.acquire_many(MAX_CONNECTIONS).await;
    }
}

async fn greet(socket: std::net::TcpStream, tls: Option<TlsAcceptor>) -> io::Result<Pin<Box<dyn Io>>> {
    let socket = TcpStream::from_std(socket)?;
    socket.set_nodelay(true)?;
    Ok(match tls {
        Some(tls) => Box::pin(tls.accept(socket).await?),
        None => Box::pin(socket),
    })
}
