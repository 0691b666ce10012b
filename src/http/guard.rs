//! Who may read the pages: an admin, or with no clients set, a browser that asked for this machine by name.

use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::header::{AUTHORIZATION, HOST, WWW_AUTHENTICATE};
use axum::http::{HeaderValue, StatusCode};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;

use crate::access::{Need, bearer, hash_token, is_loopback};
use crate::settings::TokenHash;
use crate::status::Monitor;

pub async fn admins_only(State(monitor): State<Arc<Monitor>>, mut request: Request, next: Next) -> Response {
    let (setup, headers) = (monitor.node().setup(), request.headers());
    let lets_in = |token| setup.policy.identify(token).may(Need::Admin).is_ok();
    let token = headers.get(AUTHORIZATION).and_then(|header| basic(header).or_else(|| bearer(header.as_bytes())));
    // A client's token gets a challenge too, or the browser would keep sending it and never ask for another.
    if !lets_in(token) {
        let challenge = [(WWW_AUTHENTICATE, r#"Basic realm="segmentd", charset="UTF-8""#)];
        let words = "this needs an admin's token as the password, with any user name; `segmentd token` makes one\n";
        return (StatusCode::UNAUTHORIZED, challenge, words).into_response();
    }
    // Any site can point its own name at 127.0.0.1 and have a browser read from it, but the Host then gives it away.
    if lets_in(None) && !headers.get(HOST).is_none_or(|host| is_loopback(host.as_bytes())) {
        let words = "with no clients set, the status is served only to localhost or a loopback address\n";
        return (StatusCode::FORBIDDEN, words).into_response();
    }
    request.extensions_mut().insert(token);
    next.run(request).await
}

/// The hash of the password.
fn basic(header: &HeaderValue) -> Option<TokenHash> {
    let (_, encoded) =
        header.to_str().ok()?.split_once(' ').filter(|(scheme, _)| scheme.eq_ignore_ascii_case("Basic"))?;
    let pair = BASE64_STANDARD.decode(encoded.trim()).ok()?;
    Some(hash_token(pair[memchr::memchr(b':', &pair)? + 1..].trim_ascii()))
}
