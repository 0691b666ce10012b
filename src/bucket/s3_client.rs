//! Makes the client for one bucket: its identity, region and endpoint, and the bounds on every wait.

use std::time::Duration;

use aws_config::profile::ProfileFileCredentialsProvider;
use aws_config::provider_config::ProviderConfig;
use aws_config::sts::AssumeRoleProvider;
use aws_sdk_s3::Client;
use aws_sdk_s3::config::interceptors::BeforeTransmitInterceptorContextMut;
use aws_sdk_s3::config::retry::RetryConfig;
use aws_sdk_s3::config::timeout::TimeoutConfig;
use aws_sdk_s3::config::{
    self, ConfigBag, Intercept, Region, RequestChecksumCalculation, ResponseChecksumValidation, RuntimeComponents,
    StalledStreamProtectionConfig,
};
use aws_sdk_s3::error::BoxError;

use super::location::Access;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// For one attempt at a request, apart from the body of a download.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(20);
/// For one attempt at sending a part, or at joining the parts.
const UPLOAD_TIMEOUT: Duration = Duration::from_secs(300);
/// How long the body of a download may stand still before it counts as broken.
const STALL_TIMEOUT: Duration = Duration::from_secs(5);
pub const FIRST_BACKOFF: Duration = Duration::from_millis(200);

/// Agrees, in every request, to pay for it.
#[derive(Debug)]
struct RequesterPays;

/// Whatever `access` does not say comes from the usual AWS settings.
pub async fn from_environment(access: Access) -> Client {
    let mut regions = aws_config::default_provider::region::Builder::default();
    let mut loader = aws_config::from_env().timeout_config(timeouts(REQUEST_TIMEOUT));
    if let Some(profile) = &access.profile {
        regions = regions.profile_name(profile);
        loader = loader.profile_name(profile);
    }
    let region = match access.region {
        Some(region) => Region::new(region),
        None => regions.build().region().await.unwrap_or(Region::from_static("us-east-1")),
    };
    // The default chain would prefer keys in the environment to the profile that was asked for.
    if let Some(profile) = &access.profile {
        let config = ProviderConfig::without_region().with_region(Some(region.clone()));
        let credentials = ProfileFileCredentialsProvider::builder().configure(&config).profile_name(profile).build();
        loader = loader.credentials_provider(credentials);
    }
    let shared = loader.region(region).load().await;

    let mut config = config::Builder::from(&shared);
    if let Some(role) = access.role {
        let mut assumed = AssumeRoleProvider::builder(role).session_name("segmentd").configure(&shared);
        if let Some(id) = access.external_id {
            assumed = assumed.external_id(id);
        }
        config = config.credentials_provider(assumed.build().await);
    }
    if access.requester_pays {
        config = config.interceptor(RequesterPays);
    }
    let is_elsewhere = shared.endpoint_url().is_some() || std::env::var_os("AWS_ENDPOINT_URL_S3").is_some();
    with_limits(match access.endpoint {
        Some(endpoint) => config.endpoint_url(endpoint).force_path_style(true),
        None => config.force_path_style(is_elsewhere),
    })
}

/// Bounds every wait. The SDK's optional checksums are off: other servers refuse them, a range has none, and what we
/// upload carries its own.
pub fn with_limits(config: config::Builder) -> Client {
    let stalls = StalledStreamProtectionConfig::enabled().upload_enabled(false).grace_period(STALL_TIMEOUT);
    let config = config
        .timeout_config(timeouts(REQUEST_TIMEOUT))
        .retry_config(RetryConfig::standard().with_initial_backoff(FIRST_BACKOFF))
        .stalled_stream_protection(stalls.build())
        .request_checksum_calculation(RequestChecksumCalculation::WhenRequired)
        .response_checksum_validation(ResponseChecksumValidation::WhenRequired);
    Client::from_conf(config.build())
}

pub fn for_uploads() -> config::Builder {
    config::Builder::new().timeout_config(timeouts(UPLOAD_TIMEOUT))
}

fn timeouts(attempt: Duration) -> TimeoutConfig {
    TimeoutConfig::builder().connect_timeout(CONNECT_TIMEOUT).operation_attempt_timeout(attempt).build()
}

impl Intercept for RequesterPays {
    fn name(&self) -> &'static str {
        "RequesterPays"
    }

    fn modify_before_signing(
        &self,
        context: &mut BeforeTransmitInterceptorContextMut<'_>,
        _: &RuntimeComponents,
        _: &mut ConfigBag,
    ) -> Result<(), BoxError> {
        context.request_mut().headers_mut().insert("x-amz-request-payer", "requester");
        Ok(())
    }
}
