//! HTTP/2 frames written by hand, for clients that do what no library would.

pub const DATA: u8 = 0;
pub const HEADERS: u8 = 1;
pub const SETTINGS: u8 = 4;
pub const PING: u8 = 6;
pub const GOAWAY: u8 = 7;
pub const WINDOW_UPDATE: u8 = 8;
/// The flag that ends a stream, and on SETTINGS and PING the one that acknowledges.
pub const END: u8 = 1;
const END_HEADERS: u8 = 4;

#[derive(Clone, Debug)]
pub struct Frame {
    pub kind: u8,
    pub flags: u8,
    pub stream: u32,
    pub payload: Vec<u8>,
}

pub fn frame(kind: u8, flags: u8, stream: u32, payload: &[u8]) -> Vec<u8> {
    [&(payload.len() as u32).to_be_bytes()[1..], &[kind, flags], &stream.to_be_bytes(), payload].concat()
}

pub fn preface() -> Vec<u8> {
    [&b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"[..], &frame(SETTINGS, 0, 0, &[])].concat()
}

/// Opens a call. Names and values must have under 127 bytes.
pub fn headers(stream: u32, path: &str, more: &[(&str, &str)]) -> Vec<u8> {
    let always = [(":method", "POST"), (":scheme", "http"), (":path", path), ("content-type", "application/grpc")];
    let text = |text: &str| [&[text.len() as u8], text.as_bytes()].concat();
    let block = always.iter().chain(more).flat_map(|(name, value)| [vec![0], text(name), text(value)].concat());
    frame(HEADERS, END_HEADERS, stream, &Vec::from_iter(block))
}

/// Sends bytes in frames of the size that every peer takes.
pub fn data(stream: u32, bytes: &[u8], ends: bool) -> Vec<u8> {
    let pieces = bytes.chunks(16 << 10).flat_map(|piece| frame(DATA, 0, stream, piece));
    pieces.chain(if ends { frame(DATA, END, stream, &[]) } else { vec![] }).collect()
}

/// A gRPC message behind its prefix.
pub fn message(is_compressed: bool, bytes: &[u8]) -> Vec<u8> {
    [&[u8::from(is_compressed)][..], &(bytes.len() as u32).to_be_bytes(), bytes].concat()
}

/// Takes the messages that are whole off the front of a call's bytes.
pub fn take_messages(bytes: &mut &[u8]) -> Vec<Vec<u8>> {
    let take = || {
        let len = u32::from_be_bytes(*bytes.get(1..)?.first_chunk()?) as usize;
        Some(bytes.split_off(..5 + len)?[5..].to_vec())
    };
    std::iter::from_fn(take).collect()
}

impl Frame {
    pub fn read(from: &mut impl std::io::Read) -> Option<Frame> {
        let mut head = [0; 9];
        from.read_exact(&mut head).ok()?;
        let [a, b, c, kind, flags, stream @ ..] = head;
        let mut payload = vec![0; u32::from_be_bytes([0, a, b, c]) as usize];
        from.read_exact(&mut payload).ok()?;
        Some(Frame { kind, flags, stream: u32::from_be_bytes(stream), payload })
    }
}
