//! A gRPC client straight on `h2`, which takes and gives messages as bytes. It must cost less than the server does,
//! or the figures by the wall clock would be the client's.

use std::future::poll_fn;
use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use anyhow::{Context as _, Result, ensure};
use bytes::{Buf, Bytes, BytesMut};
use h2::client::{ResponseFuture, SendRequest};
use h2::{RecvStream, SendStream};
use http::{HeaderMap, HeaderValue, Method, Request, StatusCode, Uri, header};
use parking_lot::Mutex;
use tokio::io::{AsyncWrite, BufReader};
use tokio::net::TcpStream;

use crate::server::Server;

/// A flag for compression, and the message's length.
const PREFIX_BYTES: usize = 5;
/// So large that the server never waits for the client's leave to send.
const WINDOW_BYTES: u32 = 1 << 30;
const READ_BYTES: usize = 256 << 10;

/// A connection for one method of LookupService, or for Write. It closes once its clones and calls are dropped.
#[derive(Clone)]
pub struct Connection {
    sender: SendRequest<Bytes>,
    uri: Uri,
    headers: HeaderMap,
}

/// The messages of one response.
pub struct Messages {
    body: RecvStream,
    unread: BytesMut,
}

/// Appends a message, whose fields `write` appends.
pub fn frame(out: &mut Vec<u8>, write: impl FnOnce(&mut Vec<u8>)) {
    let start = out.len();
    out.extend_from_slice(&[0; PREFIX_BYTES]);
    write(out);
    let length = (out.len() - start - PREFIX_BYTES) as u32;
    out[start + 1..start + PREFIX_BYTES].copy_from_slice(&length.to_be_bytes());
}

/// Waits for a unary call's message, and for its status, which must be OK.
pub async fn only_message(response: ResponseFuture) -> Result<BytesMut> {
    let mut messages = Messages::of(response).await?;
    let message = messages.next().await?.context("a call ended with no answer")?;
    ensure!(messages.next().await?.is_none(), "a call had two answers");
    Ok(message)
}

/// Waits for the body of a call in JSON, which must have succeeded.
pub async fn whole_body(response: ResponseFuture) -> Result<BytesMut> {
    let Messages { mut body, mut unread } = Messages::of(response).await?;
    while let Some(chunk) = body.data().await.transpose()? {
        body.flow_control().release_capacity(chunk.len())?;
        unread.extend_from_slice(&chunk);
    }
    Ok(unread)
}

impl Connection {
    pub async fn open(server: &Server, method: &str) -> Result<Connection> {
        let socket = TcpStream::connect(&server.address).await?;
        socket.set_nodelay(true)?;
        let ((reader, mut writer), gathered) = (socket.into_split(), Gathered::default());
        let (sender, mut connection) = h2::client::Builder::new()
            .initial_window_size(WINDOW_BYTES)
            .initial_connection_window_size(WINDOW_BYTES)
            .enable_push(false)
            .handshake(tokio::io::join(BufReader::with_capacity(READ_BYTES, reader), gathered.clone()))
            .await?;
        // A failure here ends the connection, and so shows as an error of each call.
        tokio::spawn(poll_fn(move |context| {
            let ended = Pin::new(&mut connection).poll(context)?;
            let mut unsent = gathered.0.lock();
            while !unsent.is_empty() {
                let sent = ready!(Pin::new(&mut writer).poll_write(context, &unsent))?;
                unsent.drain(..sent);
            }
            ended.map(anyhow::Ok)
        }));

        // The server reads as many headers as a usual client sends.
        let mut headers = server.target.request(()).into_parts().0.into_headers();
        headers.insert(header::TE, HeaderValue::from_static("trailers"));
        headers.insert(header::CONTENT_TYPE, HeaderValue::from_static("application/grpc"));
        headers.insert(header::USER_AGENT, HeaderValue::from_static("segmentd-compare"));
        let service = if method == "Write" { "WriteService" } else { "LookupService" };
        let uri = format!("http://{}/segmentd.v1.{service}/{method}", server.address).parse()?;
        Ok(Connection { sender, uri, headers })
    }

    /// The same connection, for JSON to this path.
    pub fn for_json(mut self, path: &str) -> Result<Connection> {
        self.headers.remove(header::TE);
        self.headers.insert(header::CONTENT_TYPE, HeaderValue::from_static("application/json"));
        self.uri = format!("http://{}{path}", self.uri.authority().context("it has no host")?).parse()?;
        Ok(self)
    }

    /// Begins a call. Nothing is written until this task waits, so calls that begin together share a system call.
    pub async fn begin(&mut self) -> Result<(ResponseFuture, SendStream<Bytes>)> {
        poll_fn(|context| self.sender.poll_ready(context)).await?;
        let mut request = Request::new(());
        *request.method_mut() = Method::POST;
        *request.uri_mut() = self.uri.clone();
        *request.headers_mut() = self.headers.clone();
        Ok(self.sender.send_request(request, false)?)
    }

    /// Begins a unary call, with a message from [`frame`].
    pub async fn send(&mut self, message: Bytes) -> Result<ResponseFuture> {
        let (response, mut requests) = self.begin().await?;
        requests.send_data(message, true)?;
        Ok(response)
    }
}

impl Messages {
    pub async fn of(response: ResponseFuture) -> Result<Messages> {
        let (head, body) = response.await?.into_parts();
        ensure!(head.status == StatusCode::OK, "a call had the HTTP status {}", head.status);
        // A call that fails at once has its status in the headers.
        ensure!(!head.headers.contains_key("grpc-status"), "a call failed: {:?}", head.headers);
        Ok(Messages { body, unread: BytesMut::new() })
    }

    /// Returns `None` if the call has ended with the status OK.
    pub async fn next(&mut self) -> Result<Option<BytesMut>> {
        loop {
            if let Some((&[compressed, length @ ..], rest)) = self.unread.split_first_chunk::<PREFIX_BYTES>() {
                ensure!(compressed == 0, "an answer is compressed");
                let length = u32::from_be_bytes(length) as usize;
                if rest.len() >= length {
                    self.unread.advance(PREFIX_BYTES);
                    return Ok(Some(self.unread.split_to(length)));
                }
            }
            let Some(chunk) = self.body.data().await.transpose()? else { break };
            self.body.flow_control().release_capacity(chunk.len())?;
            self.unread.extend_from_slice(&chunk);
        }
        let trailers = self.body.trailers().await?.context("a call ended with no status")?;
        ensure!(trailers.get("grpc-status").is_some_and(|status| status == "0"), "a call failed: {trailers:?}");
        ensure!(self.unread.is_empty(), "a call ended within an answer");
        Ok(None)
    }
}

/// Keeps what `h2` writes until it has no more to write. By itself it would flush after each large frame.
#[derive(Clone, Default)]
struct Gathered(Arc<Mutex<Vec<u8>>>);

impl AsyncWrite for Gathered {
    fn poll_write(self: Pin<&mut Self>, _: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.0.lock().extend_from_slice(bytes);
        Poll::Ready(Ok(bytes.len()))
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        self.poll_flush(context)
    }
}
