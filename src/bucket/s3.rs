//! A bucket that is a prefix in S3, or in a server that speaks its API.

use std::collections::VecDeque;
use std::fmt;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::time::{SystemTime, UNIX_EPOCH};

use aws_sdk_s3::Client;
use aws_sdk_s3::config::Region;
use aws_sdk_s3::primitives::{ByteStream, DateTime};
use aws_sdk_s3::types::{CompletedMultipartUpload, CompletedPart};
use parking_lot::Mutex;

use super::location::Access;
use super::object::{Listing, Object, Pointer, check_pointer_size};
use super::ranges::{RangeReader, Source};
use super::s3_client::{self, FIRST_BACKOFF, for_uploads, with_limits};
use super::s3_error::{Elsewhere, explain, is_missing, root_cause, status};
use super::task::{Task, run};

const CONFLICT_ATTEMPTS: u32 = 5;

const PART_BYTES: u64 = 8 << 20;
const PARTS_IN_FLIGHT: usize = 4;
/// S3's own limit.
const MOST_PARTS: u64 = 10_000;

/// Starts the stamp of an object whose server lists no ETags.
const TIME_STAMP: &str = "modified ";

#[derive(Debug)]
pub struct S3 {
    bucket: String,
    /// Empty, or ends in `/`.
    prefix: String,
    access: Access,
    /// It is made on first use, because finding a region can take a request.
    client: Arc<Mutex<Option<Client>>>,
}

impl S3 {
    /// Reads `BUCKET/PREFIX`.
    pub fn new(location: &str, access: Access, client: Option<&Client>) -> Result<S3, &'static str> {
        let (bucket, prefix) = location.split_once('/').unwrap_or((location, ""));
        if bucket.is_empty() || !bucket.bytes().all(|byte| byte.is_ascii_alphanumeric() || b".-_".contains(&byte)) {
            return Err("give s3://BUCKET/PREFIX, with a bucket name of letters, digits, dots and hyphens; \
                        another server's address goes in ?endpoint=URL or AWS_ENDPOINT_URL");
        }
        let prefix = match prefix.trim_matches('/') {
            "" => String::new(),
            folder => format!("{folder}/"),
        };
        let client = client.map(|client| with_limits(client.config().to_builder()));
        Ok(S3 { bucket: bucket.to_owned(), prefix, access, client: Arc::new(Mutex::new(client)) })
    }

    pub fn inner(&self, name: &str) -> S3 {
        let S3 { bucket, access, client, .. } = self;
        S3 { bucket: bucket.clone(), prefix: self.key(name) + "/", access: access.clone(), client: client.clone() }
    }

    /// Makes a call. If the answer is that the bucket is in another region, this call and all later ones go there.
    pub fn in_its_region<T>(&self, call: impl Fn(&S3) -> io::Result<T>) -> io::Result<T> {
        let outcome = call(self);
        let elsewhere = outcome.as_ref().err().and_then(|error| error.get_ref()?.downcast_ref::<Elsewhere>());
        let Some(Elsewhere(region)) = elsewhere else { return outcome };
        let config = self.client()?.config().to_builder().region(Region::new(region.clone()));
        *self.client.lock() = Some(Client::from_conf(config.build()));
        call(self)
    }

    pub fn list(&self) -> io::Result<Listing> {
        let request = self.client()?.list_objects_v2().bucket(&self.bucket).prefix(&self.prefix);
        let mut listing = Listing::default();
        let mut token = None;
        loop {
            let page = run(request.clone().set_continuation_token(token.clone()).send())?.map_err(explain)?;
            for entry in page.contents() {
                let Some(path) = entry.key().and_then(|key| key.strip_prefix(&self.prefix)) else { continue };
                let (folders, name) = path.rsplit_once('/').unwrap_or(("", path));
                if !name.is_empty() && !folders.split('/').any(|folder| folder.starts_with('.')) {
                    listing.objects.push(object(path, entry.size, entry.e_tag(), entry.last_modified));
                }
            }
            if page.is_truncated != Some(true) {
                return Ok(listing);
            }
            if page.next_continuation_token.is_none() || page.next_continuation_token == token {
                return Err(io::Error::other("the server cut the listing short and gave no way to go on"));
            }
            token = page.next_continuation_token;
        }
    }

    pub fn find(&self, path: &str) -> io::Result<Option<Object>> {
        match run(self.client()?.head_object().bucket(&self.bucket).key(self.key(path)).send())? {
            Ok(head) => Ok(Some(object(path, head.content_length, head.e_tag(), head.last_modified))),
            Err(error) if is_missing(&error) => Ok(None),
            Err(error) => Err(explain(error)),
        }
    }

    pub fn read(&self, object: &Object, range: &Range<u64>) -> io::Result<RangeReader> {
        Ok(RangeReader::new(
            Source {
                request: self.client()?.get_object().bucket(&self.bucket).key(self.key(&object.path)),
                size: object.size,
                e_tag: (!object.stamp.starts_with(TIME_STAMP)).then(|| object.stamp.clone()),
                modified: object.changed.into(),
            },
            range.clone(),
        ))
    }

    pub fn upload(&self, path: &str, file: &File) -> io::Result<()> {
        let (client, key, size) = (self.client()?, self.key(path), file.metadata()?.len());
        if size <= PART_BYTES {
            let request = client.put_object().bucket(&self.bucket).key(key).body(read_part(file, 0, size)?);
            return run(request.customize().config_override(for_uploads()).send())?.map(drop).map_err(explain);
        }
        let started = run(client.create_multipart_upload().bucket(&self.bucket).key(&key).send())?.map_err(explain)?;
        let id = started.upload_id.unwrap_or_default();
        self.upload_parts(&key, &id, file, size).inspect_err(|_| {
            // Parts that are left behind are billed. If this fails too, the first error is the one to report.
            let _ = run(client.abort_multipart_upload().bucket(&self.bucket).key(&key).upload_id(&id).send());
        })
    }

    pub fn delete(&self, path: &str) -> io::Result<()> {
        match run(self.client()?.delete_object().bucket(&self.bucket).key(self.key(path)).send())? {
            Err(error) if !is_missing(&error) => Err(explain(error)),
            _ => Ok(()),
        }
    }

    pub fn pointer(&self, path: &str) -> io::Result<Option<Pointer>> {
        let found = match run(self.client()?.get_object().bucket(&self.bucket).key(self.key(path)).send())? {
            Ok(found) => found,
            Err(error) if is_missing(&error) => return Ok(None),
            Err(error) => return Err(explain(error)),
        };
        check_pointer_size(found.content_length.unwrap_or(0).unsigned_abs())?;
        let bytes = run(found.body.collect())?
            .map_err(|error| io::Error::other(format!("the download broke off: {}", root_cause(&error))))?;
        Ok(Some(Pointer { bytes: bytes.to_vec(), version: pointer_version(found.e_tag)? }))
    }

    /// Gives the new version, or `None` if the pointer is not as expected.
    pub fn swap(&self, path: &str, expected: Option<&Pointer>, bytes: &[u8]) -> io::Result<Option<String>> {
        let mut attempt = 1;
        loop {
            let request = self.client()?.put_object().bucket(&self.bucket).key(self.key(path));
            let request = match expected {
                Some(expected) => request.if_match(&expected.version),
                None => request.if_none_match("*"),
            };
            match run(request.body(bytes.to_vec().into()).send())? {
                Ok(written) => return pointer_version(written.e_tag).map(Some),
                Err(error) if status(&error) == Some(412) || is_missing(&error) => return Ok(None),
                // Two conditional writes met, and S3 has not decided between them.
                Err(error) if status(&error) == Some(409) && attempt < CONFLICT_ATTEMPTS => {
                    std::thread::sleep(FIRST_BACKOFF * attempt);
                    attempt += 1;
                }
                Err(error) => return Err(explain(error)),
            }
        }
    }

    fn upload_parts(&self, key: &str, id: &str, file: &File, size: u64) -> io::Result<()> {
        let client = self.client()?;
        let part_bytes = PART_BYTES.max(size.div_ceil(MOST_PARTS));
        let mut in_flight: VecDeque<Task<io::Result<CompletedPart>>> = VecDeque::new();
        let mut parts = Vec::new();
        for (number, offset) in (1..).zip((0..size).step_by(part_bytes as usize)) {
            if in_flight.len() == PARTS_IN_FLIGHT
                && let Some(oldest) = in_flight.pop_front()
            {
                parts.push(oldest.wait()??);
            }
            let body = read_part(file, offset, part_bytes.min(size - offset))?;
            let request = client.upload_part().bucket(&self.bucket).key(key).upload_id(id).part_number(number);
            in_flight.push_back(Task::start(async move {
                let sent = request.body(body).customize().config_override(for_uploads()).send().await;
                Ok(CompletedPart::builder().part_number(number).set_e_tag(sent.map_err(explain)?.e_tag).build())
            })?);
        }
        for part in in_flight {
            parts.push(part.wait()??);
        }
        let request = client.complete_multipart_upload().bucket(&self.bucket).key(key).upload_id(id);
        let request = request.multipart_upload(CompletedMultipartUpload::builder().set_parts(Some(parts)).build());
        run(request.customize().config_override(for_uploads()).send())?.map(drop).map_err(explain)
    }

    fn key(&self, path: &str) -> String {
        format!("{}{path}", self.prefix)
    }

    fn client(&self) -> io::Result<Client> {
        let mut client = self.client.lock();
        if let Some(client) = &*client {
            return Ok(client.clone());
        }
        Ok(client.insert(run(s3_client::from_environment(self.access.clone()))?).clone())
    }
}

impl fmt::Display for S3 {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(format!("s3://{}/{}", self.bucket, self.prefix).trim_end_matches('/'))
    }
}

fn object(path: &str, size: Option<i64>, e_tag: Option<&str>, modified: Option<DateTime>) -> Object {
    let stamp = match e_tag.map(|e_tag| e_tag.trim_matches('"')) {
        Some(e_tag) if !e_tag.is_empty() => e_tag.to_owned(),
        _ => format!("{TIME_STAMP}{}", modified.map_or(0, |time| time.as_nanos())),
    };
    let changed = modified.and_then(|time| SystemTime::try_from(time).ok()).unwrap_or(UNIX_EPOCH);
    // The ETag of a multipart upload ends in a hyphen and the number of parts.
    let is_dated_by_start = stamp.rsplit_once('-').is_some_and(|(_, parts)| parts.parse::<u16>().is_ok());
    Object { path: path.to_owned(), size: size.unwrap_or(0).unsigned_abs(), stamp, changed, is_dated_by_start }
}

fn pointer_version(e_tag: Option<String>) -> io::Result<String> {
    e_tag.ok_or_else(|| io::Error::other("the server gives no ETag, so it cannot write on condition"))
}

fn read_part(file: &File, offset: u64, length: u64) -> io::Result<ByteStream> {
    let mut bytes = vec![0; length as usize];
    file.read_exact_at(&mut bytes, offset)?;
    Ok(bytes.into())
}
