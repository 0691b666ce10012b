//! Cuts a call's bytes into gRPC's messages, and inflates those that are compressed.
//!
//! ```text
//! message:  is compressed: u8 │ length: u32, big-endian │ protobuf
//! ```

use std::io::Read;

use flate2::bufread::GzDecoder;
use tonic::Status;

use super::room::{Charge, LARGE_BYTES};
use super::wire::write_framed;

pub const PREFIX_BYTES: usize = 5;
/// Once the ready messages have this many bytes, no more are made ready until some have been taken.
const READY_BYTES: usize = 64 << 10;

/// What a call's headers say of its compression.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Encoding {
    #[default]
    Identity,
    Gzip,
    Unknown,
}

/// Appends the protobuf of a request that came bare: as a whole body, with no prefix, and perhaps in another format.
pub type Translation = Box<dyn FnOnce(&[u8], &mut Vec<u8>) -> Result<(), Status> + Send>;

pub struct Messages {
    bytes: Vec<u8>,
    /// `bytes[start..ready_end]` are whole messages, none of them compressed.
    start: usize,
    ready_end: usize,
    ready_count: usize,
    encoding: Encoding,
    max_bytes: usize,
    charge: Charge,
}

impl Messages {
    #[inline]
    pub fn new(encoding: Encoding, max_bytes: usize, charge: Charge) -> Messages {
        Messages { bytes: vec![], start: 0, ready_end: 0, ready_count: 0, encoding, max_bytes, charge }
    }

    #[inline]
    pub fn extend(&mut self, bytes: &[u8]) {
        if self.bytes.len() + bytes.len() > self.bytes.capacity() {
            self.forget_taken();
        }
        self.bytes.extend_from_slice(bytes);
    }

    /// Takes room for a bare request: for the length that its headers announce, or for what has come if that is more.
    pub fn await_bare(&mut self, announced_bytes: usize) -> Result<(), Status> {
        let len = announced_bytes.max(self.bytes.len());
        if len > self.max_bytes {
            return Err(self.too_long());
        }
        self.reserve(len, len)?;
        self.charge.try_set(self.bytes.capacity())
    }

    /// Turns a bare request that has all come into one message.
    pub fn end_bare(&mut self, translation: Translation) -> Result<(), Status> {
        let body = match self.encoding {
            Encoding::Identity => std::mem::take(&mut self.bytes),
            Encoding::Gzip => self.inflated(&self.bytes, vec![])?,
            Encoding::Unknown => return Err(only_gzip()),
        };
        self.bytes = Vec::with_capacity(PREFIX_BYTES + body.len());
        write_framed(&mut self.bytes, |out| translation(&body, out))?;
        self.charge.try_set(self.bytes.capacity())
    }

    /// Makes whole messages ready. A faulty one is an error only once those before it have been taken.
    #[inline]
    pub fn prepare(&mut self) -> Result<(), Status> {
        let mut result = Ok(true);
        while matches!(result, Ok(true)) && self.ready_end - self.start < READY_BYTES {
            result = self.prepare_next();
        }
        self.charge.set(self.bytes.capacity());
        if self.has_ready() { Ok(()) } else { result.map(drop) }
    }

    #[inline]
    pub fn has_ready(&self) -> bool {
        self.start < self.ready_end
    }

    /// Whether there are bytes that have not been taken.
    #[inline]
    pub fn has_bytes(&self) -> bool {
        self.start < self.bytes.len()
    }

    /// Whether any bytes follow the first ready message.
    #[inline]
    pub fn has_second(&self) -> bool {
        self.ready().next().is_some_and(|first| self.start + PREFIX_BYTES + first.len() < self.bytes.len())
    }

    /// The messages that are ready, without their prefixes.
    #[inline]
    pub fn ready(&self) -> impl Iterator<Item = &[u8]> {
        let mut rest = &self.bytes[self.start..self.ready_end];
        (0..self.ready_count).map_while(move |_| {
            let (_, len) = prefix(rest)?;
            rest.split_off(..PREFIX_BYTES + len).map(|message| &message[PREFIX_BYTES..])
        })
    }

    /// Forgets this many ready messages.
    #[inline]
    pub fn consume(&mut self, count: usize) {
        self.start = match count {
            all if all == self.ready_count => self.ready_end,
            some => self.start + self.ready().take(some).map(|message| PREFIX_BYTES + message.len()).sum::<usize>(),
        };
        self.ready_count -= count;
        if !self.has_bytes() {
            self.bytes = vec![];
            self.start = 0;
            self.ready_end = 0;
        }
    }

    /// Makes the next message ready if it has all come, and returns whether it had.
    #[inline]
    fn prepare_next(&mut self) -> Result<bool, Status> {
        let Some((flag, len)) = prefix(&self.bytes[self.ready_end..]) else { return Ok(false) };
        if len > self.max_bytes {
            return Err(self.too_long());
        }
        let end = self.ready_end + PREFIX_BYTES + len;
        if end > self.bytes.len() {
            // Room for all of it is taken now, so that large requests do not each get half-way and then fail.
            if !self.has_ready() {
                self.forget_taken();
                self.reserve(PREFIX_BYTES + len, len)?;
            }
            return Ok(false);
        }
        self.ready_end = if flag == 0 { end } else { self.inflate_next(flag, len)? };
        self.ready_count += 1;
        Ok(true)
    }

    /// Puts the plain form of the next message in its place, and returns where that ends.
    #[cold]
    fn inflate_next(&mut self, flag: u8, packed_len: usize) -> Result<usize, Status> {
        match (flag, self.encoding) {
            (1, Encoding::Gzip) => {}
            (1, Encoding::Unknown) => return Err(only_gzip()),
            _ => return Err(Status::internal("a request is marked as compressed, but no grpc-encoding says how")),
        }
        self.forget_taken();
        let end = self.ready_end + PREFIX_BYTES + packed_len;
        let mut plain = self.inflated(&self.bytes[self.ready_end + PREFIX_BYTES..end], vec![0; PREFIX_BYTES])?;
        let len = plain.len() - PREFIX_BYTES;
        plain[1..PREFIX_BYTES].copy_from_slice(&(len as u32).to_be_bytes());
        self.reserve(self.bytes.len() + plain.len() - (end - self.ready_end), len)?;
        self.bytes.splice(self.ready_end..end, plain);
        Ok(self.ready_end + PREFIX_BYTES + len)
    }

    /// Appends to `plain` what some gzip holds, unless that is too long for a request.
    fn inflated(&self, packed: &[u8], mut plain: Vec<u8>) -> Result<Vec<u8>, Status> {
        let read = GzDecoder::new(packed).take(self.max_bytes as u64 + 1).read_to_end(&mut plain);
        let len = read.map_err(|error| Status::invalid_argument(format!("the request's gzip is corrupt: {error}")))?;
        if len > self.max_bytes { Err(self.too_long()) } else { Ok(plain) }
    }

    #[inline]
    fn forget_taken(&mut self) {
        if self.start > 0 {
            self.bytes.drain(..self.start);
            self.ready_end -= self.start;
            self.start = 0;
        }
    }

    /// Grows the buffer to `bytes` for a message of `message_bytes`. Only a large message can be refused.
    fn reserve(&mut self, bytes: usize, message_bytes: usize) -> Result<(), Status> {
        if bytes > self.bytes.capacity() && message_bytes >= LARGE_BYTES {
            self.charge.try_set(bytes)?;
            self.bytes.reserve_exact(bytes - self.bytes.len());
        }
        Ok(())
    }

    fn too_long(&self) -> Status {
        Status::out_of_range(format!("this call takes requests of at most {} bytes", self.max_bytes))
    }
}

fn only_gzip() -> Status {
    Status::unimplemented("requests may be compressed only with gzip")
}

#[inline(always)]
fn prefix(bytes: &[u8]) -> Option<(u8, usize)> {
    let [flag, len @ ..] = *bytes.first_chunk::<PREFIX_BYTES>()?;
    Some((flag, u32::from_be_bytes(len) as usize))
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    fn framed(message: &[u8], is_compressed: bool) -> Vec<u8> {
        let mut gzip = flate2::write::GzEncoder::new(vec![], flate2::Compression::fast());
        gzip.write_all(message).unwrap();
        let body = if is_compressed { gzip.finish().unwrap() } else { message.to_vec() };
        [&[u8::from(is_compressed)][..], &(body.len() as u32).to_be_bytes(), &body].concat()
    }

    #[test]
    fn a_stream_of_compressed_messages_holds_only_about_one_inflated() {
        let mut messages = Messages::new(Encoding::Gzip, 100_000, Charge::default());
        messages.extend(&framed(&[7; 100_000], true).repeat(50));
        for _ in 0..50 {
            messages.prepare().unwrap();
            assert!(messages.has_ready() && messages.bytes.capacity() < 250_000);
            messages.consume(1);
        }
    }

    #[test]
    fn messages_come_whole_however_they_are_cut_until_one_is_too_long() {
        let sent = [0, 3, 70_000, 100_000, 1, 100_001, 2].map(|len| vec![len as u8; len]);
        for (piece, is_compressed) in [(7, false), (7, true), (16_384, false), (1 << 20, false), (1 << 20, true)] {
            let bytes = sent.each_ref().map(|message| framed(message, is_compressed)).concat();
            let (mut messages, mut taken) = (Messages::new(Encoding::Gzip, 100_000, Charge::default()), vec![]);
            let failure = bytes.chunks(piece).try_for_each(|piece| {
                messages.extend(piece);
                while messages.prepare().map(|()| messages.has_ready())? {
                    taken.extend(messages.ready().next().map(<[u8]>::to_vec));
                    messages.consume(1);
                }
                Ok::<_, Status>(())
            });
            assert_eq!((&taken[..], failure.unwrap_err().code()), (&sent[..5], tonic::Code::OutOfRange));
        }
    }
}
