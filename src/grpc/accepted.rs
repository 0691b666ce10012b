//! A connection from its first bytes, which say whether it is HTTP/2 or HTTP/1.1, to its last.

use std::pin::Pin;
use std::time::Duration;

use tokio::io::AsyncReadExt;
use tokio::time::timeout;

use super::calls::Services;
use super::socket::{GRACE_TIME, GREETING_TIME, Io, Socket};
use super::{connection, http1};

/// The start of HTTP/2's preface. No HTTP/1.1 request that is served starts like this.
const PREFACE_START: [u8; 3] = *b"PRI";

/// Serves until the connection closes. The client is told to reconnect after `age`.
pub async fn serve(mut io: Pin<Box<dyn Io>>, services: &Services, age: Duration) {
    let mut first = [0; PREFACE_START.len()];
    let Ok(Ok(_)) = timeout(GREETING_TIME, io.read_exact(&mut first)).await else {
        return tracing::debug!("a connection sent nothing");
    };
    let mut socket = Socket::new(io, first.into());
    let has_closed_in_order = match first {
        PREFACE_START => connection::serve(socket.clone(), services, age).await,
        // The future is large, and every connection's task would otherwise have room for it.
        _ => Box::pin(http1::serve(socket.clone(), services, age)).await,
    };
    if has_closed_in_order {
        // A socket that is closed with bytes unread is reset, and the client could then lose its last answers.
        let watched = socket.clone();
        let mut rest = vec![0; 16 << 10];
        let drain = async { while socket.read(&mut rest).await.is_ok_and(|count| count > 0) {} };
        _ = timeout(GRACE_TIME, watched.in_turns(drain)).await;
    }
}
