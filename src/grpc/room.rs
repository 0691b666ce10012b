//! Bounds what slow or stalled clients can make the whole process hold: open streams, and large messages under way.
//!
//! HTTP/2's own limits are for each connection, so they multiply. Small calls take no room and are never refused.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::{Buf, Bytes};
use http_body::Frame;
use tokio::sync::{Semaphore, SemaphorePermit};
use tonic::body::Body;
use tonic::{Response, Status};

const MAX_OPEN_STREAMS: usize = 1024;
const LARGE_FROM_BYTES: usize = 64 << 10;
const MAX_LARGE_BYTES: usize = 256 << 20;

static STREAMS: Semaphore = Semaphore::const_new(MAX_OPEN_STREAMS);
static LARGE_BYTES: Semaphore = Semaphore::const_new(MAX_LARGE_BYTES);

/// A call's requests. They take room for the longest so far, since the decoder's buffer does not shrink.
pub struct Requests {
    body: Body,
    max_bytes: usize,
    /// The length prefix being read, and how many of its five bytes have come.
    prefix: (u32, u8),
    /// What is still to come of the current message.
    rest_bytes: usize,
    room: Option<SemaphorePermit<'static>>,
}

/// Room that is given back once the last of a response has been written to the socket, or dropped.
#[derive(Clone)]
struct Room(#[expect(dead_code)] Arc<SemaphorePermit<'static>>);

struct Holding<T>(T, Room);

/// A unary call's response. Pass what tonic makes of it to [`hold`].
#[inline]
pub fn for_answer(answer: Vec<u8>) -> Result<Response<Bytes>, Status> {
    let room = (answer.len() >= LARGE_FROM_BYTES).then(|| take(answer.len())).transpose()?;
    let mut response = Response::new(answer.into());
    if let Some(room) = room {
        response.extensions_mut().insert(Room(Arc::new(room)));
    }
    Ok(response)
}

/// A stream's response, which holds its room until its body is gone.
pub fn for_stream(answers: Body) -> Result<http::Response<Body>, Status> {
    let full = |_| Status::resource_exhausted(format!("{MAX_OPEN_STREAMS} streams are open; close some, or share one"));
    let room = Room(Arc::new(STREAMS.try_acquire().map_err(full)?));
    let mut response = http::Response::new(Body::new(Holding(answers, room)));
    response.headers_mut().insert(http::header::CONTENT_TYPE, tonic::metadata::GRPC_CONTENT_TYPE);
    Ok(response)
}

/// Ties a response's room to its bytes.
#[inline]
pub fn hold(mut response: http::Response<Body>) -> http::Response<Body> {
    match response.extensions_mut().remove::<Room>() {
        Some(room) => response.map(|body| Body::new(Holding(body, room))),
        None => response,
    }
}

impl Requests {
    /// A message over `max_bytes` takes no room, since the decoder refuses it.
    #[inline]
    pub fn new(body: Body, max_bytes: usize) -> Requests {
        Requests { body, max_bytes, prefix: (0, 0), rest_bytes: 0, room: None }
    }

    #[inline]
    fn admit(&mut self, mut bytes: &[u8]) -> Result<(), Status> {
        while self.rest_bytes < bytes.len() {
            bytes.advance(std::mem::take(&mut self.rest_bytes));
            // The first byte is a flag, and is shifted out by the four after it.
            self.prefix = (self.prefix.0 << 8 | u32::from(bytes.get_u8()), self.prefix.1 + 1);
            if self.prefix.1 == 5 {
                self.rest_bytes = std::mem::take(&mut self.prefix).0 as usize;
                let held = self.room.as_ref().map_or(0, SemaphorePermit::num_permits);
                if (LARGE_FROM_BYTES.max(held + 1)..=self.max_bytes).contains(&self.rest_bytes) {
                    self.room = Some(take(self.rest_bytes)?);
                }
            }
        }
        self.rest_bytes -= bytes.len();
        Ok(())
    }
}

impl http_body::Body for Requests {
    type Data = Bytes;
    type Error = Status;

    #[inline]
    fn poll_frame(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<Option<Result<Frame<Bytes>, Status>>> {
        let frame = ready!(Pin::new(&mut self.body).poll_frame(context));
        if let Some(bytes) = frame.iter().flatten().find_map(Frame::data_ref) {
            self.admit(bytes)?;
        }
        Poll::Ready(frame)
    }
}

impl http_body::Body for Holding<Body> {
    type Data = Bytes;
    type Error = Status;

    fn poll_frame(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<Option<Result<Frame<Bytes>, Status>>> {
        let frame = Pin::new(&mut self.0).poll_frame(context);
        frame.map_ok(|frame| frame.map_data(|bytes| Bytes::from_owner(Holding(bytes, self.1.clone()))))
    }

    fn is_end_stream(&self) -> bool {
        self.0.is_end_stream()
    }
}

impl AsRef<[u8]> for Holding<Bytes> {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

fn take(bytes: usize) -> Result<SemaphorePermit<'static>, Status> {
    LARGE_BYTES.try_acquire_many(bytes.try_into().unwrap_or(u32::MAX)).map_err(|_| {
        Status::resource_exhausted("256 MiB of large requests and answers are under way; try again, or ask for less")
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn requests_take_room_for_the_longest_however_they_are_cut() {
        let message = |len: u32| [&[0][..], &len.to_be_bytes(), &vec![0xff; len as usize]].concat();
        let bytes = [0, 3, 70_000, 90_000, 200_000, 80_000, 1].map(message).concat();
        for piece in [1, 4, 7, 16_384, bytes.len()] {
            let mut requests = Requests::new(Body::empty(), 100_000);
            bytes.chunks(piece).for_each(|piece| requests.admit(piece).unwrap());
            assert_eq!((requests.room.unwrap().num_permits(), requests.rest_bytes), (90_000, 0));
        }
    }
}
