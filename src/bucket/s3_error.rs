//! Turns the AWS SDK's nested errors into a sentence that says what to look at.

use std::error::Error;
use std::io;

use aws_sdk_s3::error::{ProvideErrorMetadata, SdkError};

/// S3 has named the region that the bucket is in.
#[derive(Debug, thiserror::Error)]
#[error("the bucket is in the region {0}")]
pub struct Elsewhere(pub String);

pub fn explain<E: ProvideErrorMetadata + Error + 'static>(error: SdkError<E>) -> io::Error {
    let Some(status) = status(&error) else {
        let cause = root_cause(&error);
        return io::Error::other(match &error {
            _ if chain(&error).any(is_about_credentials) => {
                // The lines after the first list every place where the SDK looked.
                let cause = cause.lines().next().unwrap_or_default().trim_end_matches(". Attempted:");
                format!(
                    "no AWS credentials could be loaded ({cause}); check the role or profile, or give AWS_ACCESS_KEY_ID"
                )
            }
            SdkError::ConstructionFailure(_) => format!("the AWS settings are wrong: {cause}"),
            SdkError::DispatchFailure(failure) if !failure.is_io() && !failure.is_timeout() => {
                format!("the request could not be sent: {cause}")
            }
            _ => format!("S3 is unreachable: {cause}"),
        });
    };
    if let Some(region) = other_region(&error, status) {
        return io::Error::other(Elsewhere(region));
    }
    let meaning = match (status, error.code().unwrap_or_default()) {
        (_, "NoSuchBucket") => "there is no such bucket",
        (301 | 307, _) | (_, "AuthorizationHeaderMalformed") => {
            "the bucket is in another region; add ?region=REGION to its location"
        }
        (_, "RequestTimeTooSkewed") => "S3 refused the request because this machine's clock is wrong",
        (_, "InvalidObjectState") => "the object is archived; restore it",
        (401 | 403, _) | (_, "ExpiredToken" | "InvalidToken") => "S3 refused the credentials",
        (429 | 500 | 502.., _) => "S3 is unavailable",
        (200..=299, _) => return io::Error::other(format!("the answer is not one of S3's: {}", root_cause(&error))),
        _ => "S3 refused the request",
    };
    let said: String =
        [error.code(), error.message()].into_iter().flatten().map(|text| format!(", {text:.200}")).collect();
    let kind =
        if error.code() == Some("InvalidObjectState") { io::ErrorKind::ResourceBusy } else { io::ErrorKind::Other };
    io::Error::new(kind, format!("{meaning} (HTTP {status}{said})"))
}

/// The region is in a header, or else in the body. An answer to HEAD has no body, and so no code either.
fn other_region<E: ProvideErrorMetadata>(error: &SdkError<E>, status: u16) -> Option<String> {
    let is_misdirected = matches!(
        (status, error.code()),
        (301 | 307, _) | (400, None | Some("AuthorizationHeaderMalformed" | "IllegalLocationConstraintException"))
    );
    let answer = error.raw_response().filter(|_| is_misdirected)?;
    let in_body = || str::from_utf8(answer.body().bytes()?).ok()?.split_once("<Region>")?.1.split('<').next();
    let region = answer.headers().get("x-amz-bucket-region").or_else(in_body)?;
    // It becomes part of a host's name.
    let is_name = !region.is_empty() && region.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-');
    is_name.then(|| region.to_owned())
}

/// The HTTP status, if there was an answer.
pub fn status<E>(error: &SdkError<E>) -> Option<u16> {
    error.raw_response().map(|response| response.status().as_u16())
}

/// Whether the object is missing. S3 gives a missing bucket the same status.
pub fn is_missing<E: ProvideErrorMetadata>(error: &SdkError<E>) -> bool {
    status(error) == Some(404) && error.code() != Some("NoSuchBucket")
}

/// The innermost error, which is the one that names the cause.
pub fn root_cause(error: &(dyn Error + 'static)) -> String {
    format!("{:.300}", chain(error).last().unwrap_or(error).to_string())
}

fn chain<'a>(error: &'a (dyn Error + 'static)) -> impl Iterator<Item = &'a (dyn Error + 'static)> {
    std::iter::successors(Some(error), |&error| error.source())
}

/// The SDK does not export the type of this error.
fn is_about_credentials(error: &(dyn Error + 'static)) -> bool {
    error.to_string().contains("credential")
}
