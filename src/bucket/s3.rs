//! A bucket that is a prefix in S3, or in a server that speaks its API.

use std::collections::VecDeque;
use std::fmt;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::OnceLock;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use aws_config::meta::region::RegionProviderChain;
use aws_sdk_s3::Client;
use aws_sdk_s3::config::retry::RetryConfig;
use aws_sdk_s3::config::timeout::TimeoutConfig;
use aws_sdk_s3::config::{self, RequestChecksumCalculation, ResponseChecksumValidation, StalledStreamProtectionConfig};
use aws_sdk_s3::primitives::{ByteStream, DateTime};
use aws_sdk_s3::types::{CompletedMultipartUpload, CompletedPart};

use super::object::{Listing, Object, Pointer, check_pointer_size};
use super::ranges::{RangeReader, Source};
use super::s3_error::{explain, is_missing, root_cause, status};
use super::task::{Task, run};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// For one attempt at a request, apart from the body of a download.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(20);
/// For one attempt at sending a part, or at joining the parts.
const UPLOAD_TIMEOUT: Duration = Duration::from_secs(300);
/// How long the body of a download may stand still before it counts as broken.
const STALL_TIMEOUT: Duration = Duration::from_secs(5);
const FIRST_BACKOFF: Duration = Duration::from_millis(200);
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
    client: OnceLock<Client>,
}

impl S3 {
    /// Reads `BUCKET/PREFIX`.
    pub fn new(location: &str, client: Option<&Client>) -> Result<S3, &'static str> {
        let (bucket, prefix) = location.split_once('/').unwrap_or((location, ""));
        if bucket.is_empty() || !bucket.bytes().all(|byte| byte.is_ascii_alphanumeric() || b".-_".contains(&byte)) {
            return Err("give s3://BUCKET/PREFIX, with a bucket name of letters, digits, dots and hyphens; \
                        another server's address goes in AWS_ENDPOINT_URL");
        }
        let prefix = match prefix.trim_matches('/') {
            "" => String::new(),
            folder => format!("{folder}/"),
        };
        let client = client.map_or_else(OnceLock::new, |client| with_limits(client.config().to_builder()).into());
        Ok(S3 { bucket: bucket.to_owned(), prefix, client })
    }

    pub fn inner(&self, name: &str) -> io::Result<S3> {
        Ok(S3 { bucket: self.bucket.clone(), prefix: self.key(name) + "/", client: self.client()?.clone().into() })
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

    pub fn read(&self, object: &Object) -> io::Result<RangeReader> {
        Ok(RangeReader::new(Source {
            request: self.client()?.get_object().bucket(&self.bucket).key(self.key(&object.path)),
            size: object.size,
            e_tag: (!object.stamp.starts_with(TIME_STAMP)).then(|| object.stamp.clone()),
            modified: object.changed.into(),
        }))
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

    /// The client is made on first use, because finding the region can take a request.
    fn client(&self) -> io::Result<&Client> {
        if let Some(client) = self.client.get() {
            return Ok(client);
        }
        let client = run(client_from_environment())?;
        Ok(self.client.get_or_init(|| client))
    }
}

impl fmt::Display for S3 {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(format!("s3://{}/{}", self.bucket, self.prefix).trim_end_matches('/'))
    }
}

async fn client_from_environment() -> Client {
    let region = RegionProviderChain::default_provider().or_else("us-east-1");
    let shared = aws_config::from_env().region(region).load().await;
    let custom_endpoint = shared.endpoint_url().is_some() || std::env::var_os("AWS_ENDPOINT_URL_S3").is_some();
    with_limits(config::Builder::from(&shared).force_path_style(custom_endpoint))
}

/// Bounds every wait. The SDK's optional checksums are off: other servers refuse them, a range has none, and what we
/// upload carries its own.
fn with_limits(config: config::Builder) -> Client {
    let stalls = StalledStreamProtectionConfig::enabled().upload_enabled(false).grace_period(STALL_TIMEOUT);
    let config = config
        .timeout_config(timeouts(REQUEST_TIMEOUT))
        .retry_config(RetryConfig::standard().with_initial_backoff(FIRST_BACKOFF))
        .stalled_stream_protection(stalls.build())
        .request_checksum_calculation(RequestChecksumCalculation::WhenRequired)
        .response_checksum_validation(ResponseChecksumValidation::WhenRequired);
    Client::from_conf(config.build())
}

fn for_uploads() -> config::Builder {
    config::Builder::new().timeout_config(timeouts(UPLOAD_TIMEOUT))
}

fn timeouts(attempt: Duration) -> TimeoutConfig {
    TimeoutConfig::builder().connect_timeout(CONNECT_TIMEOUT).operation_attempt_timeout(attempt).build()
}

fn object(path: &str, size: Option<i64>, e_tag: Option<&str>, modified: Option<DateTime>) -> Object {
    let stamp = match e_tag.map(|e_tag| e_tag.trim_matches('"')) {
        Some(e_tag) if !e_tag.is_empty() => e_tag.to_owned(),
        _ => format!("{TIME_STAMP}{}", modified.map_or(0, |time| time.as_nanos())),
    };
    let changed = modified.and_then(|time| SystemTime::try_from(time).ok()).unwrap_or(UNIX_EPOCH);
    Object { path: path.to_owned(), size: size.unwrap_or(0).unsigned_abs(), stamp, changed }
}

fn pointer_version(e_tag: Option<String>) -> io::Result<String> {
    e_tag.ok_or_else(|| io::Error::other("the server gives no ETag, so it cannot write on condition"))
}

fn read_part(file: &File, offset: u64, length: u64) -> io::Result<ByteStream> {
    let mut bytes = vec![0; length as usize];
    file.read_exact_at(&mut bytes, offset)?;
    Ok(bytes.into())
}
