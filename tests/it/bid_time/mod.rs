//! Privacy signals, JSON, OpenRTB and changes to single campaigns, through the real binary.

mod changes;
mod doors;
mod guards;
mod iab;
pub mod readers;
pub mod strings;

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use serde_json::{Value, json};

use crate::harness::*;

const JSON: &str = "Content-Type: application/json";
const LOOKUP: &str = "/segmentd.v1.LookupService/Lookup";
const BID: &str = "/openrtb/12345";

/// An HTTP/1.1 connection to the gRPC port.
pub struct Http(BufReader<TcpStream>);

#[derive(Debug)]
pub struct Answered {
    pub status: u16,
    /// In lower case.
    headers: String,
    pub body: Value,
}

impl Http {
    fn open(server: &Server) -> Http {
        let socket = TcpStream::connect(&server.grpc).unwrap();
        socket.set_read_timeout(Some(Duration::from_secs(120))).unwrap();
        Http(BufReader::new(socket))
    }

    /// `start` is a method and a path. `Host` and `Content-Length` are added unless `headers` has them.
    fn send(&mut self, start: &str, headers: &[&str], body: impl AsRef<[u8]>) -> &mut Http {
        let usual = [("Host", "127.0.0.1".into()), ("Content-Length", body.as_ref().len().to_string())];
        let usual = usual.into_iter().filter(|(name, _)| !headers.iter().any(|header| header.starts_with(name)));
        let usual = Vec::from_iter(usual.map(|(name, value)| format!("{name}: {value}")));
        let lines = String::from_iter(
            usual.iter().map(String::as_str).chain(headers.iter().copied()).map(|line| format!("{line}\r\n")),
        );
        // A server that refuses a request may close before all of it is sent.
        _ = self
            .0
            .get_mut()
            .write_all(&[format!("{start} HTTP/1.1\r\n{lines}\r\n").as_bytes(), body.as_ref()].concat());
        self
    }

    fn receive(&mut self) -> Answered {
        let mut headers = String::new();
        while self.0.read_line(&mut headers).unwrap() > 2 {}
        let headers = headers.to_lowercase();
        let length = headers.lines().find_map(|line| line.strip_prefix("content-length: "));
        let mut body = vec![0; length.unwrap_or_else(|| panic!("no length in {headers:?}")).parse().unwrap()];
        self.0.read_exact(&mut body).unwrap();
        Answered {
            status: headers[9..12].parse().unwrap(),
            body: serde_json::from_slice(&body).unwrap_or_default(),
            headers,
        }
    }
}

impl Answered {
    /// Asserts the status, and words that the body must have.
    #[track_caller]
    fn assert(&self, status: u16, words: &str) {
        assert!(self.status == status && self.body.to_string().contains(words), "{self:#?}");
    }
}

/// Sends JSON, with the server's token.
pub fn post(server: &Server, path: &str, body: impl ToString) -> Answered {
    let token = format!("Authorization: Bearer {}", server.token);
    Http::open(server).send(&format!("POST {path}"), &[JSON, &token], body.to_string()).receive()
}

/// Ann is in 1, and Bob in 2. Their prices are $1.10 and $1.20.
fn ann_and_bob() -> Site {
    let site = Site::with_taxonomy();
    site.deliver(&triton("full.20270101.001.gaid"), format!("{ANN}\t1\n{BOB}\t2\n{CAT}\t1"));
    site
}

fn about_ann() -> String {
    json!({"account": ACCOUNT, "ids": [format!("gaid:{ANN}")]}).to_string()
}
