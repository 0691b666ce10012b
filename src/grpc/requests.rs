//! A call's requests as they arrive, and the flow control that makes a client wait for the server.

use std::pin::Pin;
use std::task::{Context, Poll};

use bytes::Bytes;
use h2::RecvStream;
use hyper::body::{Body as _, Incoming};
use tonic::Status;

use super::messages::{Messages, Translation};

/// Whatever arrives is taken from h2 at once, so that it is charged for. The client may send more only while no
/// whole request waits, so a call holds at most one request and one window.
pub struct Requests {
    body: Body,
    pub messages: Messages,
    /// What will turn a bare request into protobuf. It is taken once the whole body has come.
    translation: Option<Translation>,
    has_ended: bool,
    /// Bytes that still count against the client's window.
    unreleased_bytes: usize,
}

pub enum Body {
    Http2(RecvStream),
    Http1(Incoming),
}

impl Requests {
    #[inline]
    pub fn new(body: Body, messages: Messages) -> Requests {
        Requests { body, messages, translation: None, has_ended: false, unreleased_bytes: 0 }
    }

    /// Has the whole body read as one request. One that is said to be too long is refused before it comes.
    pub fn expect_bare(&mut self, translation: Translation, announced_bytes: usize) -> Result<(), Status> {
        self.translation = Some(translation);
        self.messages.await_bare(announced_bytes)
    }

    /// Waits until some request is ready, and returns true, or until there are no more.
    #[inline]
    pub fn poll_any(&mut self, context: &mut Context) -> Poll<Result<bool, Status>> {
        while !self.has_ended
            && let Poll::Ready(data) = self.body.poll_data(context)
        {
            match data.transpose()? {
                Some(data) => {
                    self.unreleased_bytes += data.len();
                    self.messages.extend(&data);
                }
                None => self.has_ended = true,
            }
        }
        if self.translation.is_some() {
            self.messages.await_bare(0)?;
            if self.has_ended
                && let Some(translation) = self.translation.take()
            {
                self.messages.end_bare(translation)?;
            }
        }
        if self.translation.is_none() {
            self.messages.prepare()?;
        }
        match (self.messages.has_ready(), self.has_ended) {
            (true, _) => Poll::Ready(Ok(true)),
            (false, true) if self.messages.has_bytes() => Poll::Ready(Err(Status::internal("a request is cut short"))),
            (false, true) => Poll::Ready(Ok(false)),
            (false, false) => {
                if self.unreleased_bytes > 0
                    && let Body::Http2(body) = &mut self.body
                {
                    // It fails only for a call that has gone, which the next poll finds.
                    let _ = body.flow_control().release_capacity(std::mem::take(&mut self.unreleased_bytes));
                }
                Poll::Pending
            }
        }
    }

    /// Waits until a unary call's one request is ready, and the client has sent its end.
    #[inline]
    pub fn poll_only(&mut self, context: &mut Context) -> Poll<Result<(), Status>> {
        if !std::task::ready!(self.poll_any(context))? || self.messages.has_second() {
            return Poll::Ready(Err(Status::internal("this call takes exactly one request")));
        }
        if self.has_ended { Poll::Ready(Ok(())) } else { Poll::Pending }
    }

    #[inline]
    pub fn into_messages(self) -> Messages {
        self.messages
    }
}

impl Body {
    #[inline]
    fn poll_data(&mut self, context: &mut Context) -> Poll<Option<Result<Bytes, Status>>> {
        match self {
            Body::Http2(body) => body.poll_data(context).map_err(|_| gone()),
            Body::Http1(body) => Pin::new(body)
                .poll_frame(context)
                .map_ok(|frame| frame.into_data().unwrap_or_default())
                .map_err(|_| gone()),
        }
    }
}

pub fn gone() -> Status {
    Status::cancelled("the caller has gone")
}
