//! How the command line reaches a running server.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use tokio::runtime::Runtime;
use tonic::metadata::AsciiMetadataValue;
use tonic::transport::{Certificate, Channel, ClientTlsConfig, Endpoint, Identity};
use tonic::{Code, Request, Response, Status};

use super::convert::report;
use super::proto::admin_service_client::AdminServiceClient;
use super::proto::audience_service_client::AudienceServiceClient;
use super::proto::lookup_service_client::LookupServiceClient;
use super::proto::write_service_client::WriteServiceClient;
use super::proto::*;
use crate::metrics::CODES;
use crate::model::Report;
use crate::settings::SettingsError;

const TOKEN_VARIABLE: &str = "SEGMENTD_TOKEN";

#[derive(Clone, Debug, Default, clap::Args)]
#[command(next_help_heading = "The server, to which the token in SEGMENTD_TOKEN is sent")]
pub struct Target {
    /// Its gRPC address
    #[arg(long, value_name = "HOST:PORT", default_value = "127.0.0.1:50051", env = "SEGMENTD_SERVER")]
    server: String,
    /// Speak TLS, trusting the system's authorities
    #[arg(long)]
    tls: bool,
    /// Speak TLS, trusting this authority's PEM certificate
    #[arg(long, value_name = "FILE")]
    tls_ca: Option<PathBuf>,
    /// Show this PEM client certificate
    #[arg(long, value_name = "FILE", requires = "tls_key")]
    tls_cert: Option<PathBuf>,
    /// The client certificate's key
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    tls_key: Option<PathBuf>,
    #[arg(skip = authorization(&std::env::var(TOKEN_VARIABLE).unwrap_or_default()))]
    authorization: Option<AsciiMetadataValue>,
}

/// A connection whose calls block.
pub struct Client {
    target: Target,
    channel: Channel,
    runtime: Runtime,
    /// What its changes tell the audit.
    reason: String,
}

/// A call that failed. It reads `CODE: message`.
#[derive(Debug, thiserror::Error)]
#[error("{}: {message}", CODES[*.code as usize])]
pub struct CallError {
    code: Code,
    message: String,
}

impl CallError {
    /// Whether the same call would only be refused again.
    pub fn is_refusal(&self) -> bool {
        matches!(
            self.code,
            Code::FailedPrecondition | Code::InvalidArgument | Code::PermissionDenied | Code::Unauthenticated
        )
    }
}

impl Target {
    pub fn plain(address: &str) -> Target {
        Target { server: address.to_owned(), ..Target::default() }
    }

    pub fn with_token(self, token: &str) -> Target {
        Target { authorization: authorization(token), ..self }
    }

    /// Opens a new connection.
    pub async fn channel(&self) -> Result<Channel> {
        let tls = self.tls || self.tls_ca.is_some() || self.tls_cert.is_some();
        let wrong = |_| SettingsError(format!("--server takes HOST:PORT, not {:?}", self.server));
        let endpoint = Endpoint::from_shared(format!("{}://{}", if tls { "https" } else { "http" }, self.server))
            .map_err(wrong)?;
        let endpoint = if tls { endpoint.tls_config(self.tls_config()?)? } else { endpoint };
        endpoint.connect_timeout(Duration::from_secs(10)).connect().await.map_err(|error| {
            anyhow!("cannot reach segmentd at {}: {}", self.server, anyhow::Error::from(error).root_cause())
        })
    }

    pub fn request<T>(&self, message: T) -> Request<T> {
        let mut request = Request::new(message);
        if let Some(value) = &self.authorization {
            request.metadata_mut().insert("authorization", value.clone());
        }
        request
    }

    pub fn connect(&self) -> Result<Client> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        Ok(Client { target: self.clone(), channel: runtime.block_on(self.channel())?, runtime, reason: String::new() })
    }

    fn tls_config(&self) -> Result<ClientTlsConfig> {
        let read = |path: &PathBuf| std::fs::read(path).with_context(|| format!("cannot read {}", path.display()));
        let config = match &self.tls_ca {
            Some(path) => ClientTlsConfig::new().ca_certificate(Certificate::from_pem(read(path)?)),
            None => ClientTlsConfig::new().with_native_roots(),
        };
        Ok(match (&self.tls_cert, &self.tls_key) {
            (Some(certificate), Some(key)) => config.identity(Identity::from_pem(read(certificate)?, read(key)?)),
            _ => config,
        })
    }
}

impl Client {
    /// The same connection, whose changes give the audit this reason.
    pub fn because(self, reason: &str) -> Client {
        Client { reason: reason.to_owned(), ..self }
    }

    pub fn lookup(&self, account: &str, ids: &[String]) -> Result<LookupResponse> {
        self.wait(self.lookups().lookup(self.request(LookupRequest {
            account: account.into(),
            ids: ids.into(),
            ..Default::default()
        })))
    }

    pub fn explain(&self, account: &str, ids: &[String]) -> Result<ExplainResponse> {
        self.wait(self.lookups().explain(self.request(ExplainRequest {
            account: account.into(),
            ids: ids.into(),
            ..Default::default()
        })))
    }

    pub fn reload(&self) -> Result<Report> {
        let answer = self.wait(self.admin().reload(self.request(ReloadRequest {})))?;
        Ok(report(answer.deliveries, answer.version, answer.errors))
    }

    /// The status document, as JSON.
    pub fn status(&self) -> Result<String> {
        Ok(self.wait(self.admin().status(self.request(StatusRequest::default())))?.json)
    }

    pub fn withdraw(&self, path: &str) -> Result<Report> {
        let answer = self.wait(
            self.admin().withdraw(self.request(WithdrawRequest { path: path.into(), reason: self.reason.clone() })),
        )?;
        Ok(report(answer.deliveries, answer.version, vec![]))
    }

    pub fn release(&self, path: &str) -> Result<Report> {
        let answer = self.wait(
            self.admin().release(self.request(ReleaseRequest { path: path.into(), reason: self.reason.clone() })),
        )?;
        Ok(report(answer.deliveries, answer.version, vec![]))
    }

    pub fn rebuild(&self, feed: &str, force: bool) -> Result<Report> {
        let answer = self.wait(self.admin().rebuild(self.request(RebuildRequest {
            feed: feed.into(),
            force,
            reason: self.reason.clone(),
        })))?;
        Ok(report(answer.deliveries, answer.version, vec![]))
    }

    pub fn drop_feed(&self, feed: &str) -> Result<Report> {
        let answer = self.wait(
            self.admin().drop_feed(self.request(DropFeedRequest { feed: feed.into(), reason: self.reason.clone() })),
        )?;
        Ok(report(answer.deliveries, answer.version, vec![]))
    }

    pub fn drop_id_type(&self, feed: &str, id_type: &str) -> Result<Report> {
        let request = DropIdTypeRequest { feed: feed.into(), id_type: id_type.into(), reason: self.reason.clone() };
        let answer = self.wait(self.admin().drop_id_type(self.request(request)))?;
        Ok(report(answer.deliveries, answer.version, vec![]))
    }

    pub fn erase(&self, ids: Vec<String>) -> Result<EraseResponse> {
        self.wait(self.admin().erase(self.request(EraseRequest { ids, reason: self.reason.clone() })))
    }

    pub fn unerase(&self, ids: Vec<String>) -> Result<UneraseResponse> {
        self.wait(self.admin().unerase(self.request(UneraseRequest { ids, reason: self.reason.clone() })))
    }

    pub fn write(&self, feed: &str, changes: Vec<Change>) -> Result<WriteResponse> {
        self.wait(self.writes().write(self.request(WriteRequest { feed: feed.into(), changes })))
    }

    pub fn writes(&self) -> WriteServiceClient<Channel> {
        WriteServiceClient::new(self.channel())
    }

    pub fn lookups(&self) -> LookupServiceClient<Channel> {
        LookupServiceClient::new(self.channel()).max_decoding_message_size(usize::MAX)
    }

    pub fn audiences(&self) -> AudienceServiceClient<Channel> {
        AudienceServiceClient::new(self.channel()).max_decoding_message_size(usize::MAX)
    }

    pub fn admin(&self) -> AdminServiceClient<Channel> {
        AdminServiceClient::new(self.channel()).max_decoding_message_size(usize::MAX)
    }

    pub fn channel(&self) -> Channel {
        self.channel.clone()
    }

    pub fn request<T>(&self, message: T) -> Request<T> {
        self.target.request(message)
    }

    pub fn block_on<T>(&self, future: impl Future<Output = T>) -> T {
        self.runtime.block_on(future)
    }

    /// Waits for a call. A failure is a [`CallError`].
    pub fn wait<T>(&self, call: impl Future<Output = Result<Response<T>, Status>>) -> Result<T> {
        self.block_on(call).map(Response::into_inner).map_err(|status| {
            let hint = match status.code() {
                Code::Unauthenticated => format!(" (here, set {TOKEN_VARIABLE})"),
                _ if std::error::Error::source(&status).is_some() => {
                    " (the connection failed; do both ends agree on TLS?)".into()
                }
                _ => String::new(),
            };
            CallError { code: status.code(), message: format!("{}{hint}", status.message()) }.into()
        })
    }
}

/// A token that no header can carry is sent as none, and the server then says that it is missing or wrong.
fn authorization(token: &str) -> Option<AsciiMetadataValue> {
    let token = token.trim();
    if token.is_empty() {
        return None;
    }
    let mut value: AsciiMetadataValue = format!("Bearer {token}").parse().ok()?;
    value.set_sensitive(true);
    Some(value)
}
