//! An S3 server on loopback: s3s-fs, with the ETags and conditions that it lacks, a log of requests, and faults that a
//! test switches on.

use std::io;
use std::net::SocketAddr;
use std::process::Command;
use std::sync::Arc;
use std::time::Duration;

use aws_sdk_s3::config::{Credentials, Region};
use axum::body::Body;
use axum::extract::{Request, State};
use axum::response::{IntoResponse, Response};
use axum::serve::ListenerExt;
use bytes::Bytes;
use futures_util::{StreamExt, stream};
use http::{Method, StatusCode};
use parking_lot::Mutex;
use s3s::auth::SimpleAuth;
use s3s::dto::*;
use s3s::service::{S3Service, S3ServiceBuilder};
use s3s::{S3, S3Request, S3Response, S3Result, s3_error};
use s3s_fs::FileSystem;
use segmentd::bucket::Bucket;
use tempfile::TempDir;
use tokio::runtime::Runtime;
use tokio::sync::RwLock;

/// The one bucket that the server has.
pub const BUCKET: &str = "partners";
const ACCESS_KEY: &str = "test-access-key";
const REGION: &str = "us-east-1";

/// Stops when it is dropped. Its methods block, and may be called inside a runtime or outside one.
pub struct S3Server {
    address: SocketAddr,
    objects: Objects,
    front: Arc<Front>,
    runtime: Option<Runtime>,
    _root: TempDir,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    /// Answers 503.
    Outage,
    /// Answers 403, as to a key that has been revoked.
    RefuseCredentials,
    /// Answers 409, as when two conditional writes meet.
    Conflict,
    /// Does what was asked, and answers 500.
    LoseAnswer,
    /// Sends half of the body, and closes the connection.
    CutBody,
    /// Sends half of the body, and then nothing.
    StallBody,
    /// Acts as if the request had no such header.
    IgnoreHeader(&'static str),
    /// Answers as to a download from Glacier.
    Archived,
    /// Answers 301, and names this region in a header.
    Redirect(&'static str),
    /// Answers 400, and names this region in the body.
    WrongRegion(&'static str),
    /// Answers as STS does to AssumeRole, with this access key.
    GrantRole(&'static str),
}

/// A request, as the log keeps it and as a fault chooses it.
#[derive(Clone, Debug)]
pub struct Seen {
    pub method: Method,
    /// Empty for a listing.
    pub key: String,
    pub range: Option<String>,
    pub query: String,
    /// Its Authorization header, which names the key and the region.
    pub signed_for: String,
    pub agrees_to_pay: bool,
}

impl Seen {
    pub fn is_download(&self) -> bool {
        self.method == Method::GET && !self.key.is_empty()
    }
}

impl S3Server {
    pub fn start() -> S3Server {
        S3Server::with_key(ACCESS_KEY)
    }

    /// One that knows only this access key, whose secret is `secret-of-KEY`.
    pub fn with_key(key: &str) -> S3Server {
        let root = TempDir::new().unwrap();
        std::fs::create_dir(root.path().join(BUCKET)).unwrap();
        let objects = Objects(Arc::new(RwLock::new(FileSystem::new(root.path()).unwrap())));
        let mut service = S3ServiceBuilder::new(objects.clone());
        service.set_auth(SimpleAuth::from_single(key, secret_of(key)));
        let front = Arc::new(Front { service: service.build(), log: Mutex::default(), rule: Mutex::default() });

        let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        listener.set_nonblocking(true).unwrap();
        let address = listener.local_addr().unwrap();
        let router = axum::Router::new().fallback(answer).with_state(Arc::clone(&front));
        let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(2).enable_all().build().unwrap();
        runtime.spawn(async move {
            let listener = tokio::net::TcpListener::from_std(listener).unwrap();
            axum::serve(listener.tap_io(|socket| drop(socket.set_nodelay(true))), router).await
        });
        S3Server { address, objects, front, runtime: Some(runtime), _root: root }
    }

    pub fn url(&self) -> String {
        format!("http://{}", self.address)
    }

    /// What to give `--inbox`, `--publish` or `--follow`.
    pub fn location(&self, prefix: &str) -> String {
        format!("s3://{BUCKET}/{prefix}")
    }

    /// The prefix, for use in this process.
    pub fn bucket(&self, prefix: &str) -> Bucket {
        Bucket::with_client(&self.location(prefix), &self.client()).unwrap()
    }

    pub fn client(&self) -> aws_sdk_s3::Client {
        client_for(self.address)
    }

    /// Points a child process at this server, and away from whatever AWS account the developer has.
    pub fn configure<'a>(&self, command: &'a mut Command) -> &'a mut Command {
        for (name, _) in std::env::vars_os().filter(|(name, _)| name.as_encoded_bytes().starts_with(b"AWS_")) {
            command.env_remove(name);
        }
        command.env("AWS_ENDPOINT_URL", self.url()).envs([
            ("AWS_ACCESS_KEY_ID", ACCESS_KEY),
            ("AWS_SECRET_ACCESS_KEY", &secret_of(ACCESS_KEY)),
            ("AWS_REGION", REGION),
            ("AWS_EC2_METADATA_DISABLED", "true"),
            ("AWS_CONFIG_FILE", "/dev/null"),
            ("AWS_SHARED_CREDENTIALS_FILE", "/dev/null"),
            ("NO_PROXY", "127.0.0.1"),
        ])
    }

    /// Stores an object, unseen by the log and the faults.
    pub fn put(&self, key: &str, bytes: impl AsRef<[u8]>) {
        let body = Some(s3s::Body::from(bytes.as_ref().to_vec()).into());
        let input = PutObjectInput { bucket: BUCKET.into(), key: key.into(), body, ..Default::default() };
        let objects = self.objects.clone();
        let (sender, done) = std::sync::mpsc::channel();
        let runtime = self.runtime.as_ref().unwrap();
        runtime.spawn(async move { sender.send(objects.put_object(request(input)).await.map(drop)).is_ok() });
        done.recv().unwrap().unwrap();
    }

    /// Makes every request meet `fault`, until `mend`.
    pub fn fail(&self, fault: Fault) {
        self.fail_when(fault, usize::MAX, |_| true);
    }

    /// Makes the next `times` requests that `chosen` picks meet `fault`. It takes the place of any earlier fault.
    pub fn fail_when(&self, fault: Fault, times: usize, chosen: impl Fn(&Seen) -> bool + Send + 'static) {
        *self.front.rule.lock() = Some(Rule { fault, times, chosen: Box::new(chosen) });
    }

    pub fn mend(&self) {
        *self.front.rule.lock() = None;
    }

    /// The requests since the last call.
    pub fn take_requests(&self) -> Vec<Seen> {
        std::mem::take(&mut self.front.log.lock())
    }
}

impl Drop for S3Server {
    fn drop(&mut self) {
        self.runtime.take().unwrap().shutdown_background();
    }
}

/// A client with the test keys, which reads nothing from the environment.
pub fn client_for(address: SocketAddr) -> aws_sdk_s3::Client {
    let config = aws_sdk_s3::Config::builder()
        .endpoint_url(format!("http://{address}"))
        .force_path_style(true)
        .region(Region::new(REGION))
        .credentials_provider(Credentials::new(ACCESS_KEY, secret_of(ACCESS_KEY), None, None, "test"));
    aws_sdk_s3::Client::from_conf(config.build())
}

/// What stands between the socket and the S3 service.
struct Front {
    service: S3Service,
    log: Mutex<Vec<Seen>>,
    rule: Mutex<Option<Rule>>,
}

struct Rule {
    fault: Fault,
    times: usize,
    chosen: Box<dyn Fn(&Seen) -> bool + Send>,
}

async fn answer(State(front): State<Arc<Front>>, mut request: Request) -> Response {
    let headers = request.headers();
    let header = |name| headers.get(name).map(|value| value.to_str().unwrap().to_owned());
    let seen = Seen {
        method: request.method().clone(),
        key: request.uri().path().splitn(3, '/').nth(2).unwrap_or_default().to_owned(),
        range: header("range"),
        query: request.uri().query().unwrap_or_default().to_owned(),
        signed_for: header("authorization").unwrap_or_default(),
        agrees_to_pay: header("x-amz-request-payer").is_some_and(|payer| payer == "requester"),
    };
    let fault = front.rule.lock().as_mut().filter(|rule| rule.times > 0 && (rule.chosen)(&seen)).map(|rule| {
        rule.times -= 1;
        rule.fault
    });
    front.log.lock().push(seen);
    match fault {
        Some(Fault::Outage) => return refusal(StatusCode::SERVICE_UNAVAILABLE, "ServiceUnavailable"),
        Some(Fault::RefuseCredentials) => return refusal(StatusCode::FORBIDDEN, "InvalidAccessKeyId"),
        Some(Fault::Conflict) => return refusal(StatusCode::CONFLICT, "ConditionalRequestConflict"),
        Some(Fault::Archived) => return refusal(StatusCode::FORBIDDEN, "InvalidObjectState"),
        Some(Fault::Redirect(region)) => {
            let answer = refusal(StatusCode::MOVED_PERMANENTLY, "PermanentRedirect");
            return ([("x-amz-bucket-region", region)], answer).into_response();
        }
        Some(Fault::WrongRegion(region)) => {
            let body = format!("<Error><Code>AuthorizationHeaderMalformed</Code><Region>{region}</Region></Error>");
            return (StatusCode::BAD_REQUEST, body).into_response();
        }
        Some(Fault::GrantRole(key)) => return granted(key).into_response(),
        Some(Fault::IgnoreHeader(name)) => drop(request.extensions_mut().insert(Ignored(name))),
        _ => {}
    }
    // A task of its own, so that a client that is killed does not leave a write half done.
    let served = tokio::spawn(async move { front.service.call(request.map(s3s::Body::http_body_unsync)).await });
    let response = served.await.unwrap().unwrap().map(Body::new);
    match fault {
        Some(Fault::LoseAnswer) => refusal(StatusCode::INTERNAL_SERVER_ERROR, "InternalError"),
        Some(Fault::CutBody) => halve(response, Duration::from_millis(20)).await,
        Some(Fault::StallBody) => halve(response, Duration::from_secs(600)).await,
        _ => response,
    }
}

fn secret_of(key: &str) -> String {
    format!("secret-of-{key}")
}

fn granted(key: &str) -> String {
    format!(
        "<AssumeRoleResponse><AssumeRoleResult><Credentials><AccessKeyId>{key}</AccessKeyId>\
         <SecretAccessKey>{}</SecretAccessKey><SessionToken>token</SessionToken>\
         <Expiration>2099-01-01T00:00:00Z</Expiration></Credentials></AssumeRoleResult></AssumeRoleResponse>",
        secret_of(key)
    )
}

fn refusal(status: StatusCode, code: &str) -> Response {
    (status, format!("<Error><Code>{code}</Code></Error>")).into_response()
}

/// Sends half of the body, and breaks the connection after a pause, without which that half would not be flushed.
async fn halve(response: Response, pause: Duration) -> Response {
    let (head, body) = response.into_parts();
    let whole = axum::body::to_bytes(body, usize::MAX).await.unwrap();
    let end = stream::once(async move {
        tokio::time::sleep(pause).await;
        Err::<Bytes, _>(io::Error::other("cut"))
    });
    Response::from_parts(head, Body::from_stream(stream::iter([Ok(whole.slice(..whole.len() / 2))]).chain(end)))
}

/// A header to overlook. It cannot be removed, since it is signed.
#[derive(Clone, PartialEq)]
struct Ignored(&'static str);

/// s3s-fs keeps an object and its ETag in two files, and checks a condition before it writes: the lock makes each
/// operation one step.
#[derive(Clone)]
struct Objects(Arc<RwLock<FileSystem>>);

type Answer<T> = S3Result<S3Response<T>>;

#[async_trait::async_trait]
impl S3 for Objects {
    async fn list_objects_v2(&self, list: S3Request<ListObjectsV2Input>) -> Answer<ListObjectsV2Output> {
        let files = self.0.read().await;
        let mut page = files.list_objects_v2(list).await?;
        for object in page.output.contents.iter_mut().flatten() {
            let head =
                HeadObjectInput { bucket: BUCKET.into(), key: object.key.clone().unwrap(), ..Default::default() };
            object.e_tag = files.head_object(request(head)).await?.output.e_tag;
        }
        Ok(page)
    }

    async fn get_object(&self, mut get: S3Request<GetObjectInput>) -> Answer<GetObjectOutput> {
        match get.extensions.get() {
            Some(Ignored("if-match")) => get.input.if_match = None,
            Some(Ignored("range")) => get.input.range = None,
            _ => {}
        }
        let wanted = get.input.if_match.clone().and_then(ETagCondition::into_etag);
        let found = self.0.read().await.get_object(get).await?;
        if wanted.is_some() && wanted != found.output.e_tag {
            return Err(s3_error!(PreconditionFailed));
        }
        Ok(found)
    }

    async fn head_object(&self, head: S3Request<HeadObjectInput>) -> Answer<HeadObjectOutput> {
        self.0.read().await.head_object(head).await
    }

    async fn put_object(&self, put: S3Request<PutObjectInput>) -> Answer<PutObjectOutput> {
        self.0.write().await.put_object(put).await
    }

    async fn delete_object(&self, delete: S3Request<DeleteObjectInput>) -> Answer<DeleteObjectOutput> {
        self.0.write().await.delete_object(delete).await
    }

    async fn create_multipart_upload(
        &self,
        create: S3Request<CreateMultipartUploadInput>,
    ) -> Answer<CreateMultipartUploadOutput> {
        self.0.read().await.create_multipart_upload(create).await
    }

    async fn upload_part(&self, part: S3Request<UploadPartInput>) -> Answer<UploadPartOutput> {
        self.0.read().await.upload_part(part).await
    }

    async fn complete_multipart_upload(
        &self,
        complete: S3Request<CompleteMultipartUploadInput>,
    ) -> Answer<CompleteMultipartUploadOutput> {
        self.0.write().await.complete_multipart_upload(complete).await
    }

    async fn abort_multipart_upload(
        &self,
        abort: S3Request<AbortMultipartUploadInput>,
    ) -> Answer<AbortMultipartUploadOutput> {
        self.0.write().await.abort_multipart_upload(abort).await
    }
}

fn request<T>(input: T) -> S3Request<T> {
    S3Request {
        input,
        method: Method::default(),
        uri: Default::default(),
        headers: Default::default(),
        extensions: Default::default(),
        credentials: None,
        region: None,
        service: None,
        trailing_headers: None,
    }
}
