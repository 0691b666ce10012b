//! A call's requests as they arrive, and the flow control that makes a client wait for the server.

use std::task::{Context, Poll};

use h2::RecvStream;
use tonic::Status;

use super::messages::Messages;

/// Whatever arrives is taken from h2 at once, so that it is charged for. The client is let send more only while no
/// whole request waits, so a call holds at most one request and one window.
pub struct Requests {
    body: RecvStream,
    pub messages: Messages,
    has_ended: bool,
    /// Bytes that still count against the client's window.
    unreleased_bytes: usize,
}

impl Requests {
    #[inline]
    pub fn new(body: RecvStream, messages: Messages) -> Requests {
        Requests { body, messages, has_ended: false, unreleased_bytes: 0 }
    }

    /// Waits until some request is ready, and returns true, or until there are no more.
    #[inline]
    pub fn poll_any(&mut self, context: &mut Context) -> Poll<Result<bool, Status>> {
        while !self.has_ended
            && let Poll::Ready(data) = self.body.poll_data(context)
        {
            match data.transpose().map_err(|_| gone())? {
                Some(data) => {
                    self.unreleased_bytes += data.len();
                    self.messages.extend(&data);
                }
                None => self.has_ended = true,
            }
        }
        self.messages.prepare()?;
        match (self.messages.has_ready(), self.has_ended) {
            (true, _) => Poll::Ready(Ok(true)),
            (false, true) if self.messages.has_bytes() => Poll::Ready(Err(Status::internal("a request is cut short"))),
            (false, true) => Poll::Ready(Ok(false)),
            (false, false) => {
                if self.unreleased_bytes > 0 {
                    // It fails only for a call that has gone, which the next poll finds.
                    let _ = self.body.flow_control().release_capacity(std::mem::take(&mut self.unreleased_bytes));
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

pub fn gone() -> Status {
    Status::cancelled("the caller has gone")
}
