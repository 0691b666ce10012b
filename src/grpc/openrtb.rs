//! The OpenRTB door. A bid becomes a Match request, and Match's answer becomes what an ad server adds to its bid.

use tonic::Status;

use super::json::{end, write_number, write_string};
use super::wire::{self, NUMBER, fields, numbers, write_bytes, write_nested, write_text};
use crate::formats::bid::{Bid, Privacy};
use crate::model::write_varint;
use crate::settings::Settings;

/// The account follows this in a bid's path.
pub const PATH: &str = "/openrtb/";

/// Appends the protobuf of a `MatchRequest`.
pub fn read_request(account: &[u8], body: &[u8], settings: &Settings, out: &mut Vec<u8>) -> Result<(), String> {
    let bid = Bid::read(body)?;
    write_bytes(out, wire::ACCOUNT as u8, account);
    bid.for_each_id(&settings.openrtb.eids, |id_type, value| {
        write_nested(out, wire::IDS as u8, |out| {
            [id_type, ":", value].iter().for_each(|part| out.extend(part.bytes()))
        });
    });
    wire::write_number(out, wire::INCLUDE_SEGMENTS as u8, 1);
    let (first, second) = bid.privacy();
    for Privacy { lmt, coppa, gpc, gdpr, tcf, gpp, gpp_sid, us_privacy } in [first].into_iter().chain(second) {
        write_nested(out, wire::PRIVACY as u8, |out| {
            for (field, is_set) in [(wire::LMT, lmt), (wire::COPPA, coppa), (wire::GDPR, gdpr), (wire::GPC, gpc)] {
                wire::write_number(out, field as u8, is_set.into());
            }
            for (field, text) in [(wire::TCF, tcf), (wire::GPP, gpp), (wire::US_PRIVACY, us_privacy)] {
                write_text(out, field as u8, &text);
            }
            write_nested(out, wire::GPP_SID as u8, |out| gpp_sid.iter().for_each(|id| write_varint(out, *id as usize)));
        });
    }
    Ok(())
}

pub fn refusal(why: String) -> Status {
    Status::invalid_argument(format!("the bid request cannot be read: {why:.300}"))
}

/// Appends the JSON of a `MatchResponse`. Every member is there, even when it is empty.
pub fn write_answer(answer: &[u8], out: &mut Vec<u8>) {
    out.extend_from_slice(br#"{"user":{"data":"#);
    write_list(answer, 5, out, |feed, out| {
        out.extend_from_slice(br#"{"id":"#);
        write_string(first(feed, 1), out);
        out.extend_from_slice(br#","segment":"#);
        write_list(feed, 2, out, |id, out| {
            out.extend_from_slice(br#"{"id":"#);
            write_string(id, out);
            out.push(b'}');
        });
        out.push(b'}');
    });
    out.extend_from_slice(br#"},"campaigns":"#);
    write_list(answer, 1, out, |campaign, out| {
        write_priced(br#"{"campaign_id":"#, campaign, out);
        out.extend_from_slice(br#","segments_used":"#);
        write_list(campaign, 3, out, write_string);
        out.extend_from_slice(br#","fees":"#);
        write_list(campaign, 4, out, |fee, out| {
            write_priced(br#"{"feed":"#, fee, out);
            out.push(b'}');
        });
        out.push(b'}');
    });
    out.extend_from_slice(br#","restricted":"#);
    write_string(first(answer, 9), out);
    out.extend_from_slice(br#","unavailable_feeds":"#);
    write_list(answer, 4, out, write_string);
    out.extend_from_slice(br#","ignored_ids":"#);
    write_number(number(answer, 3), out);
    out.extend_from_slice(br#","version":"#);
    write_number(number(answer, 2), out);
    out.push(b'}');
}

/// A `CampaignMatch` and a `FeedFee` both start with a name and a price.
#[inline(always)]
fn write_priced(opening: &[u8], message: &[u8], out: &mut Vec<u8>) {
    out.extend_from_slice(opening);
    write_string(first(message, 1), out);
    out.extend_from_slice(br#","cpm_micros":"#);
    write_number(number(message, 2), out);
}

#[inline(always)]
fn write_list(message: &[u8], field: u32, out: &mut Vec<u8>, write: impl Fn(&[u8], &mut Vec<u8>)) {
    out.push(b'[');
    for (_, value) in fields(message).filter(|(key, _)| *key == field) {
        write(value, out);
        out.push(b',');
    }
    end(b']', out);
}

#[inline(always)]
fn first(message: &[u8], field: u32) -> &[u8] {
    fields(message).find(|(key, _)| *key == field).unwrap_or_default().1
}

#[inline(always)]
fn number(message: &[u8], field: u32) -> u64 {
    numbers(first(message, field | NUMBER)).next().unwrap_or(0)
}
