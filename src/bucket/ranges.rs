//! Streams one version of an S3 object. Ranges are fetched ahead on several connections, since one is slower than the
//! loader, and a range whose body breaks is resumed where it broke.

use std::collections::VecDeque;
use std::io::{self, Cursor, Read};
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use aws_sdk_s3::operation::get_object::builders::GetObjectFluentBuilder;
use aws_sdk_s3::primitives::{ByteStream, DateTime};

use super::object::{one_line, replaced};
use super::s3_error::{explain, is_missing, root_cause, status};
use super::task::Task;

const RANGE_BYTES: u64 = 8 << 20;
/// A reader holds at most this many ranges, counting the one being read.
const RANGES_HELD: usize = 6;
/// A range fails when its body has broken this often. The SDK retries the requests themselves.
const MOST_BREAKS: u32 = 5;
const PAUSE_AFTER_BREAK: Duration = Duration::from_millis(50);

/// One version of an object, and the request that fetches it.
pub struct Source {
    pub request: GetObjectFluentBuilder,
    pub size: u64,
    /// Without quotes. Where a server lists none, `modified` tells versions apart.
    pub e_tag: Option<String>,
    pub modified: DateTime,
}

pub struct RangeReader {
    source: Arc<Source>,
    current: Cursor<Vec<u8>>,
    ahead: VecDeque<Task<io::Result<Vec<u8>>>>,
    /// What has not been asked for yet.
    left: Range<u64>,
    /// Reading on after a failure would skip a range.
    failure: Option<(io::ErrorKind, String)>,
}

impl RangeReader {
    pub fn new(source: Source, left: Range<u64>) -> RangeReader {
        let source = Arc::new(source);
        RangeReader { source, current: Cursor::default(), ahead: VecDeque::new(), left, failure: None }
    }

    /// Moves to the next range, which is empty once all is read.
    fn advance(&mut self) -> io::Result<()> {
        self.current = Cursor::default();
        while self.ahead.len() < RANGES_HELD && !self.left.is_empty() {
            let range = self.left.start..self.left.end.min(self.left.start + RANGE_BYTES);
            self.left.start = range.end;
            self.ahead.push_back(Task::start(Arc::clone(&self.source).fetch(range))?);
        }
        if let Some(next) = self.ahead.pop_front() {
            self.current = Cursor::new(next.wait()??);
        }
        Ok(())
    }
}

impl Read for RangeReader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let used_up = self.current.position() == self.current.get_ref().len() as u64;
        if used_up
            && self.failure.is_none()
            && let Err(error) = self.advance()
        {
            self.ahead.clear();
            self.failure = Some((error.kind(), one_line(error)));
        }
        match &self.failure {
            Some((kind, failure)) => Err(io::Error::new(*kind, failure.clone())),
            None => self.current.read(buffer),
        }
    }
}

impl Source {
    async fn fetch(self: Arc<Source>, range: Range<u64>) -> io::Result<Vec<u8>> {
        let length = (range.end - range.start) as usize;
        let mut bytes = Vec::with_capacity(length);
        let mut breaks = 0;
        loop {
            let mut body = self.body(range.start + bytes.len() as u64..range.end).await?;
            let cause = loop {
                match body.next().await {
                    Some(Ok(chunk)) if bytes.len() + chunk.len() > length => return Err(wrong_range()),
                    Some(Ok(chunk)) => bytes.extend_from_slice(&chunk),
                    Some(Err(error)) => break root_cause(&error),
                    None => break "the body ended early".to_owned(),
                }
            };
            if bytes.len() == length {
                return Ok(bytes);
            }
            breaks += 1;
            if breaks == MOST_BREAKS {
                return Err(io::Error::other(format!("the download broke off {breaks} times: {cause}")));
            }
            tokio::time::sleep(PAUSE_AFTER_BREAK * breaks).await;
        }
    }

    /// Asks for a range, and checks the answer too, since some servers ignore `If-Match` or `Range`.
    async fn body(&self, range: Range<u64>) -> io::Result<ByteStream> {
        let span = format!("{}-{}", range.start, range.end - 1);
        let condition = self.e_tag.as_ref().map(|e_tag| format!("\"{e_tag}\""));
        let answer = match self.request.clone().range(format!("bytes={span}")).set_if_match(condition).send().await {
            Ok(answer) => answer,
            Err(error) if matches!(status(&error), Some(412 | 416)) || is_missing(&error) => return Err(replaced()),
            Err(error) => return Err(explain(error)),
        };
        let same_version = match (&self.e_tag, answer.e_tag()) {
            (Some(listed), Some(sent)) => listed == sent.trim_matches('"'),
            _ => answer.last_modified.is_none_or(|sent| sent.secs() == self.modified.secs()),
        };
        match answer.content_range().and_then(|sent| sent.strip_prefix("bytes ")?.split_once('/')) {
            _ if !same_version => Err(replaced()),
            Some((_, size)) if size.parse().is_ok_and(|size: u64| size != self.size) => Err(replaced()),
            Some((sent, _)) if sent == span => Ok(answer.body),
            None if range == (0..self.size) => Ok(answer.body),
            _ => Err(wrong_range()),
        }
    }
}

fn wrong_range() -> io::Error {
    io::Error::other("the server did not send the range of bytes that was asked for")
}
