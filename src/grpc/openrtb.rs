//! The OpenRTB door. A bid becomes a Match request, and Match's answer becomes what an ad server adds to its bid.

use percent_encoding::percent_decode_str;
use tonic::Status;

use super::json::{end, write_number, write_string};
use super::wire::{self, NUMBER, field, fields, numbers, write_nested, write_text};
use crate::formats::bid::{Bid, Privacy};
use crate::model::write_varint;
use crate::settings::Settings;

/// The account follows this in a bid's path.
pub const PATH: &str = "/openrtb/";

/// An account's name is held while the body comes, and no connection is charged for it, so it has to be short.
const MAX_ACCOUNT_BYTES: usize = 512;

/// The account that a bid's path names.
pub fn account(path: &str) -> Result<String, Status> {
    let account = percent_decode_str(path[PATH.len()..].trim_end_matches('/')).decode_utf8().ok();
    let why = || format!("the path must end with an account, in at most {MAX_ACCOUNT_BYTES} bytes of UTF-8");
    let account = account.filter(|account| (1..=MAX_ACCOUNT_BYTES).contains(&account.len()));
    account.map(Into::into).ok_or_else(|| Status::invalid_argument(why()))
}

/// Appends the protobuf of a `MatchRequest`.
pub fn read_request(account: &str, body: &[u8], settings: &Settings, out: &mut Vec<u8>) -> Result<(), String> {
    // A stray byte in a page's title must not cost the bid its answer.
    let text = str::from_utf8(body).map_or_else(|_| String::from_utf8_lossy(body), Into::into);
    let bid = Bid::read(&text)?;
    write_text(out, wire::ACCOUNT as u8, account);
    for (id_type, value) in bid.ids(&settings.openrtb.eids)? {
        write_nested(out, wire::IDS as u8, |out| {
            [id_type, ":", &value].iter().for_each(|part| out.extend(part.bytes()))
        });
    }
    wire::write_number(out, wire::INCLUDE_SEGMENTS as u8, 1);
    let (first, second) = bid.privacy();
    for Privacy { lmt, coppa, gpc, gdpr, tcf, gpp, gpp_sid, us_privacy } in [first].into_iter().chain(second) {
        write_nested(out, wire::PRIVACY as u8, |out| {
            for (signal, is_set) in [(wire::LMT, lmt), (wire::COPPA, coppa), (wire::GPC, gpc)] {
                wire::write_number(out, signal as u8, is_set.into());
            }
            // `gdpr` is written even when it is false, which is not the same as unknown.
            if let Some(applies) = gdpr {
                out.extend([(wire::GDPR as u8) << 3, applies.into()]);
            }
            for (signal, text) in [(wire::TCF, tcf), (wire::GPP, gpp), (wire::US_PRIVACY, us_privacy)] {
                write_text(out, signal as u8, &text);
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
    write_list(answer, field::MATCH_FEEDS, out, |feed, out| {
        out.extend_from_slice(br#"{"id":"#);
        write_string(text_of(feed, field::FEED_NAME), out);
        out.extend_from_slice(br#","segment":"#);
        write_list(feed, field::FEED_SEGMENT_IDS, out, |id, out| {
            out.extend_from_slice(br#"{"id":"#);
            write_string(id, out);
            out.push(b'}');
        });
        out.push(b'}');
    });
    out.extend_from_slice(br#"},"campaigns":"#);
    write_list(answer, field::MATCH_CAMPAIGNS, out, |campaign, out| {
        out.extend_from_slice(br#"{"campaign_id":"#);
        write_string(text_of(campaign, field::CAMPAIGN_ID), out);
        out.extend_from_slice(br#","cpm_micros":"#);
        write_number(number_of(campaign, field::CAMPAIGN_CPM_MICROS), out);
        out.extend_from_slice(br#","segments_used":"#);
        write_list(campaign, field::CAMPAIGN_SEGMENTS_USED, out, write_string);
        out.extend_from_slice(br#","fees":"#);
        write_list(campaign, field::CAMPAIGN_FEES, out, |fee, out| {
            out.extend_from_slice(br#"{"feed":"#);
            write_string(text_of(fee, field::FEE_FEED), out);
            out.extend_from_slice(br#","cpm_micros":"#);
            write_number(number_of(fee, field::FEE_CPM_MICROS), out);
            out.push(b'}');
        });
        out.push(b'}');
    });
    out.extend_from_slice(br#","restricted":"#);
    write_string(text_of(answer, field::RESTRICTED), out);
    out.extend_from_slice(br#","unavailable_feeds":"#);
    write_list(answer, field::UNAVAILABLE, out, write_string);
    out.extend_from_slice(br#","ignored_ids":"#);
    write_number(number_of(answer, field::IGNORED_IDS), out);
    out.extend_from_slice(br#","version":"#);
    write_number(number_of(answer, field::VERSION), out);
    out.push(b'}');
}

/// Writes a repeated field as a JSON list, with `write` for each of its values.
#[inline(always)]
fn write_list(message: &[u8], field: u8, out: &mut Vec<u8>, write: impl Fn(&[u8], &mut Vec<u8>)) {
    out.push(b'[');
    for (_, value) in fields(message).filter(|(key, _)| *key == u32::from(field)) {
        write(value, out);
        out.push(b',');
    }
    end(b']', out);
}

/// The bytes of a text field. They are empty if the message lacks it.
#[inline(always)]
fn text_of(message: &[u8], field: u8) -> &[u8] {
    find(message, field.into())
}

/// The value of a varint field, or 0 if the message lacks it.
#[inline(always)]
fn number_of(message: &[u8], field: u8) -> u64 {
    numbers(find(message, u32::from(field) | NUMBER)).next().unwrap_or(0)
}

#[inline(always)]
fn find(message: &[u8], wanted: u32) -> &[u8] {
    fields(message).find(|(key, _)| *key == wanted).unwrap_or_default().1
}
