//! The Write call. Its request is read in place, since decoding one would take an allocation for each id and segment.

use std::future::poll_fn;

use tonic::Status;

use super::reply::Reply;
use super::requests::Requests;
use super::wire::{NUMBER, malformed, numbers, take_field, write_framed, write_nested, write_number, write_text};
use crate::answer::{WriteQueue, Writing};
use crate::node::{Node, Serving};
use crate::settings::TokenHash;

/// The fields of `WriteRequest`, and of `Change`.
const FEED: u32 = 1;
const CHANGES: u32 = 2;
const ID: u32 = 1;
const ADD: u32 = 2;
const REMOVE: u32 = 3;
const TTL_S: u32 = 4 | NUMBER;

pub async fn serve(
    node: &Node,
    queue: &WriteQueue,
    token: Option<TokenHash>,
    mut requests: Requests,
    reply: &mut Reply<'_>,
) -> Result<(), Status> {
    reply.wait(poll_fn(|context| requests.poll_only(context))).await?;
    let Writing { write, ignored, .. } =
        read(&node.serving(), token, requests.into_messages().ready().next().unwrap_or_default())?;
    let version = reply.wait(async { Ok(queue.submit(write).await?) }).await?;
    let mut answer = Vec::with_capacity(16);
    write_framed(&mut answer, |out| {
        write_number(out, 1, version);
        for (index, cause) in ignored {
            write_nested(out, 2, |out| {
                write_number(out, 1, index.into());
                write_text(out, 2, cause.cause());
            });
        }
    });
    // The write has been made, so its answer must not be refused for its size.
    reply.send(answer)
}

fn read<'a>(serving: &'a Serving, token: Option<TokenHash>, request: &[u8]) -> Result<Writing<'a>, Status> {
    let text = |bytes| str::from_utf8(bytes).map_err(|_| malformed());
    // The feed may come after the changes, so a first pass looks only for it.
    let (mut feed, mut rest) = ("", request);
    while !rest.is_empty() {
        if let (FEED, value) = take_field(&mut rest).ok_or_else(malformed)? {
            feed = text(value)?;
        }
    }
    let mut writing = Writing::begin(serving, token, feed)?;
    let (mut adds, mut removals) = (vec![], vec![]);
    rest = request;
    while !rest.is_empty() {
        let (CHANGES, mut change) = take_field(&mut rest).ok_or_else(malformed)? else { continue };
        let (mut id, mut ttl_s) = (&[][..], 0);
        while !change.is_empty() {
            match take_field(&mut change).ok_or_else(malformed)? {
                (ID, value) => id = value,
                (ADD, value) => adds.push(text(value)?),
                (REMOVE, value) => removals.push(text(value)?),
                (TTL_S, value) => ttl_s = numbers(value).next().unwrap_or(0).try_into().unwrap_or(u32::MAX),
                _ => {}
            }
        }
        writing.change(id, ttl_s, &adds, &removals)?;
        adds.clear();
        removals.clear();
    }
    Ok(writing)
}
