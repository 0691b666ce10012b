//! The ways in which a call may come: gRPC, the Connect protocol, and OpenRTB. All but gRPC are turned into gRPC's
//! messages on the way in, and back on the way out, so nothing behind this knows which it was.

use std::sync::Arc;

use http::request::Parts;
use http::{HeaderValue, StatusCode, Version};
use tonic::metadata::GRPC_CONTENT_TYPE;
use tonic::{Code, Status};

use super::head::ContentType;
use super::json::{self, Call};
use super::messages::{PREFIX_BYTES, Translation};
use super::openrtb;
use super::wire::write_framed;
use crate::metrics::CODES;
use crate::settings::Settings;

const JSON: HeaderValue = HeaderValue::from_static("application/json");
/// Connect marks a stream's last message with this, in the first byte of its prefix.
const END_OF_STREAM_FLAG: u8 = 2;

#[derive(Clone, Copy, Debug)]
pub enum Protocol {
    Grpc,
    /// It frames messages as gRPC does, and ends with a message in place of trailers. `buf curl` uses it for reflection.
    ConnectStream,
    /// This and the two below are bare: a body is one message, with no prefix before it.
    Proto,
    Json(Call),
    Bid,
}

impl Protocol {
    /// The protocol that a request is in. If it is in none, the refusal comes with its HTTP status.
    pub fn of(request: &Parts, content_type: ContentType) -> Result<Protocol, (StatusCode, Status)> {
        let (path, is_http2) = (request.uri.path(), request.version == Version::HTTP_2);
        let is_bid = path.starts_with(openrtb::PATH);
        let is_post = request.method == http::Method::POST;
        match content_type {
            ContentType::Grpc | ContentType::None if is_http2 && !is_bid => Ok(Protocol::Grpc),
            ContentType::ConnectStream if is_http2 && !is_bid => Ok(Protocol::ConnectStream),
            ContentType::Json if is_bid && is_post => Ok(Protocol::Bid),
            ContentType::Json if is_post && let Some(call) = Call::of(path) => Ok(Protocol::Json(call)),
            _ if !is_bid && Call::of(path).is_none() => Err((
                StatusCode::NOT_FOUND,
                Status::unimplemented(
                    "segmentd has no such unary call; the status page is on the port of --http-listen",
                ),
            )),
            _ if !is_post => Err((StatusCode::METHOD_NOT_ALLOWED, Status::unimplemented("every call is a POST"))),
            ContentType::Proto if !is_bid => Ok(Protocol::Proto),
            // A page in a browser can send a form to any address, but not JSON.
            _ => Err((
                StatusCode::UNSUPPORTED_MEDIA_TYPE,
                Status::invalid_argument("send the header Content-Type: application/json; gRPC needs HTTP/2"),
            )),
        }
    }

    #[inline]
    pub fn is_bare(self) -> bool {
        !matches!(self, Protocol::Grpc | Protocol::ConnectStream)
    }

    /// For a bare request: what turns it into protobuf.
    pub fn translation(self, path: &str, settings: impl FnOnce() -> Arc<Settings>) -> Result<Translation, Status> {
        Ok(match self {
            Protocol::Json(call) => Box::new(move |body, out| {
                let refusal = |why| Status::invalid_argument(format!("the request's JSON cannot be read: {why:.300}"));
                call.read_request(body, out).map_err(|error| refusal(error.to_string()))
            }),
            Protocol::Bid => {
                let (account, settings) = (openrtb::account(path)?, settings());
                Box::new(move |body, out| {
                    openrtb::read_request(&account, body, &settings, out).map_err(openrtb::refusal)
                })
            }
            _ => Box::new(|body, out| {
                out.extend_from_slice(body);
                Ok(())
            }),
        })
    }

    /// A bare answer's body, from gRPC's framed message.
    pub fn body(self, mut framed: Vec<u8>) -> Vec<u8> {
        let (message, mut out) = (&framed[PREFIX_BYTES..], vec![]);
        match self {
            Protocol::Json(call) => {
                out.reserve(message.len() + message.len() / 4 + 128);
                call.write_answer(message, &mut out);
            }
            Protocol::Bid => {
                out.reserve(2 * message.len() + 256);
                openrtb::write_answer(message, &mut out);
            }
            _ => out = framed.split_off(PREFIX_BYTES),
        }
        out
    }

    #[inline]
    pub fn content_type(self, is_failure: bool) -> HeaderValue {
        match self {
            Protocol::Grpc => GRPC_CONTENT_TYPE,
            Protocol::ConnectStream => HeaderValue::from_static("application/connect+proto"),
            Protocol::Proto if !is_failure => HeaderValue::from_static("application/proto"),
            _ => JSON,
        }
    }
}

/// A failure as Connect has it in a body.
pub fn error_json(status: &Status) -> Vec<u8> {
    let code =
        if status.code() == Code::Cancelled { "canceled".into() } else { CODES[status.code() as usize].to_lowercase() };
    let mut out = format!(r#"{{"code":"{code}","message":"#).into_bytes();
    json::write_string(status.message().as_bytes(), &mut out);
    out.push(b'}');
    out
}

/// The last message of a Connect stream, which has its outcome.
pub fn end_of_stream(failure: Option<&Status>) -> Vec<u8> {
    let mut out = vec![];
    write_framed(&mut out, |out| {
        out.push(b'{');
        if let Some(status) = failure {
            out.extend_from_slice(br#""error":"#);
            out.extend(error_json(status));
        }
        out.push(b'}');
    });
    out[0] = END_OF_STREAM_FLAG;
    out
}

/// The HTTP status that the Connect protocol gives to a gRPC code.
pub fn http_status(code: Code) -> StatusCode {
    match code {
        Code::Ok => StatusCode::OK,
        Code::Cancelled => StatusCode::from_u16(499).expect("it has three digits"),
        Code::InvalidArgument | Code::FailedPrecondition | Code::OutOfRange => StatusCode::BAD_REQUEST,
        Code::Unauthenticated => StatusCode::UNAUTHORIZED,
        Code::PermissionDenied => StatusCode::FORBIDDEN,
        Code::NotFound => StatusCode::NOT_FOUND,
        Code::AlreadyExists | Code::Aborted => StatusCode::CONFLICT,
        Code::ResourceExhausted => StatusCode::TOO_MANY_REQUESTS,
        Code::Unknown | Code::Internal | Code::DataLoss => StatusCode::INTERNAL_SERVER_ERROR,
        Code::Unimplemented => StatusCode::NOT_IMPLEMENTED,
        Code::Unavailable => StatusCode::SERVICE_UNAVAILABLE,
        Code::DeadlineExceeded => StatusCode::GATEWAY_TIMEOUT,
    }
}
