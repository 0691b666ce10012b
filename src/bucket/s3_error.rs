//! Turns the AWS SDK's nested errors into a sentence that says what to look at.

use std::error::Error;
use std::io;

use aws_sdk_s3::error::{ProvideErrorMetadata, SdkError};

pub fn explain<E: ProvideErrorMetadata + Error + 'static>(error: SdkError<E>) -> io::Error {
    let Some(status) = status(&error) else {
        let cause = root_cause(&error);
        return io::Error::other(match &error {
            _ if chain(&error).any(is_about_credentials) => {
                // The lines after the first list every place where the SDK looked.
                let cause = cause.lines().next().unwrap_or_default().trim_end_matches(". Attempted:");
                format!("no AWS credentials could be loaded ({cause}); give a role, AWS_PROFILE or AWS_ACCESS_KEY_ID")
            }
            SdkError::ConstructionFailure(_) => format!("the AWS settings are wrong: {cause}"),
            SdkError::DispatchFailure(failure) if !failure.is_io() && !failure.is_timeout() => {
                format!("the request could not be sent: {cause}")
            }
            _ => format!("S3 is unreachable: {cause}"),
        });
    };
    let meaning = match (status, error.code().unwrap_or_default()) {
        (_, "NoSuchBucket") => "there is no such bucket",
        (301 | 307, _) | (_, "AuthorizationHeaderMalformed") => "the bucket is in another region; set AWS_REGION",
        (_, "RequestTimeTooSkewed") => "S3 refused the request because this machine's clock is wrong",
        (_, "InvalidObjectState") => "the object is archived; restore it",
        (401 | 403, _) | (_, "ExpiredToken" | "InvalidToken") => "S3 refused the credentials",
        (429 | 500 | 502.., _) => "S3 is unavailable",
        (200..=299, _) => return io::Error::other(format!("the answer is not one of S3's: {}", root_cause(&error))),
        _ => "S3 refused the request",
    };
    let said: String =
        [error.code(), error.message()].into_iter().flatten().map(|text| format!(", {text:.200}")).collect();
    io::Error::other(format!("{meaning} (HTTP {status}{said})"))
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
