//! Carries calls to tonic's generated services. Their requests are read, limited and charged for as lookups' are, and
//! tonic is handed each one whole.

use std::future::poll_fn;

use bytes::Bytes;
use http::Uri;
use http_body_util::{BodyExt, Full};
use tonic::codegen::Service;
use tonic::service::Routes;
use tonic::{Code, Status};

use super::reply::Reply;
use super::requests::Requests;
use super::wire::write_framed;
use crate::settings::TokenHash;

/// Serves one call. The service finds the caller's token among its request's extensions.
pub async fn serve(
    routes: &Routes,
    uri: Uri,
    token: Option<TokenHash>,
    mut requests: Requests,
    reply: &mut Reply<'_>,
) -> Result<(), Status> {
    if !uri.path().ends_with("/ServerReflectionInfo") {
        reply.wait(poll_fn(|context| requests.poll_only(context))).await?;
        let mut messages = requests.into_messages();
        let request = request(&uri, token, messages.ready().next());
        // The bytes stay charged for, since tonic now holds them.
        messages.consume(1);
        return forward(routes, request, reply, None).await;
    }
    // Reflection answers each request of its stream by itself.
    reply.open()?;
    while reply.wait(poll_fn(|context| requests.poll_any(context))).await? {
        let request = request(&uri, token, requests.messages.ready().next());
        requests.messages.consume(1);
        forward(routes, request, reply, Some(&mut requests)).await?;
    }
    Ok(())
}

fn request(uri: &Uri, token: Option<TokenHash>, message: Option<&[u8]>) -> http::Request<Full<Bytes>> {
    let mut framed = vec![];
    write_framed(&mut framed, |out| out.extend_from_slice(message.unwrap_or_default()));
    let mut request = http::Request::new(Full::new(framed.into()));
    *request.method_mut() = http::Method::POST;
    *request.uri_mut() = uri.clone();
    if let Some(token) = token {
        request.extensions_mut().insert(token);
    }
    request
}

/// Sends a service's answers on, and returns its status. `later` are the requests that may still be arriving.
async fn forward(
    routes: &Routes,
    request: http::Request<Full<Bytes>>,
    reply: &mut Reply<'_>,
    mut later: Option<&mut Requests>,
) -> Result<(), Status> {
    let called = routes.clone().call(request);
    let (head, mut body) = reply.wait(async { called.await.map_err(|never| match never {}) }).await?.into_parts();
    let mut status = Status::from_header_map(&head.headers);
    while let Some(frame) = reply.wait(async { body.frame().await.transpose() }).await? {
        match frame.into_data() {
            // The call is unary. Only health and reflection have streams, and their replies have `is_ending`.
            Ok(data) if reply.is_ending.is_none() => reply.send_only(data.to_vec())?,
            Ok(data) => {
                poll_fn(|context| reply.poll_window(context, later.as_deref_mut())).await?;
                reply.send(data.to_vec())?;
            }
            Err(frame) => status = frame.trailers_ref().and_then(Status::from_header_map),
        }
    }
    match status {
        Some(status) if status.code() != Code::Ok => Err(status),
        _ => Ok(()),
    }
}
