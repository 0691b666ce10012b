//! One call's changes, checked as a door reads them.

use super::round::admit;
use super::unanswered::{Limit, Unanswered};
use crate::access::Need;
use crate::model::{EVENTS_PREFIX, Id, IdError, MAX_SEGMENT_ID_BYTES, is_segment_id};
use crate::node::Serving;
use crate::settings::{FeedSettings, TokenHash};
use crate::store::{OptOuts, Write};

const DAY_S: u32 = 86_400;
pub const MAX_TTL_S: u32 = 3_660 * DAY_S;
const MAX_NAME_BYTES: usize = 128;

pub struct Writing<'a> {
    pub write: Write,
    /// The changes whose ids cannot be read, by their place in the call.
    pub ignored: Vec<(u32, IdError)>,
    settings: FeedSettings,
    opt_outs: &'a OptOuts,
}

impl<'a> Writing<'a> {
    pub fn begin(serving: &'a Serving, token: Option<TokenHash>, feed: &str) -> Result<Writing<'a>, Unanswered> {
        let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"._-".contains(&byte);
        let is_name = |name: &str| (1..=MAX_NAME_BYTES).contains(&name.len()) && name.bytes().all(is_plain);
        if !feed.strip_prefix(EVENTS_PREFIX).is_some_and(is_name) {
            return Err(Unanswered::Invalid(format!(
                "only a feed named events/NAME takes writes, where NAME is up to {MAX_NAME_BYTES} letters, digits, dots, \
                 dashes and underscores"
            )));
        }
        admit(serving, token, Need::Write(feed))?;
        let settings = serving.setup.config.settings.feed(feed);
        let opt_outs = &serving.directory.log.opt_outs;
        Ok(Writing { write: Write::to(feed), ignored: vec![], settings, opt_outs })
    }

    /// Takes the next change. `id` is written `type:value`, and a `ttl_s` of 0 stands for the feed's own.
    #[inline]
    pub fn change(&mut self, id: &[u8], ttl_s: u32, adds: &[&str], removals: &[&str]) -> Result<(), Unanswered> {
        let place = self.write.change_count() + self.ignored.len();
        Limit::CHANGES.check(place + 1)?;
        let invalid = |why: String| Err(Unanswered::Invalid(format!("change {place}, counted from 0: {why}")));
        if ttl_s > MAX_TTL_S {
            return invalid(format!(
                "ttl_s is over {MAX_TTL_S}, which is {} days; is it a date, or milliseconds?",
                MAX_TTL_S / DAY_S
            ));
        }
        if !adds.iter().chain(removals).all(|segment| is_segment_id(segment)) {
            return invalid(format!("a segment id is text of 1 to {MAX_SEGMENT_ID_BYTES} bytes, with no space"));
        }
        let default_ttl_s = || u32::from(self.settings.ttl_days).clamp(1, MAX_TTL_S / DAY_S) * DAY_S;
        match self.id(id) {
            Ok(id) => self.write.push(id, if ttl_s == 0 { default_ttl_s() } else { ttl_s }, adds, removals)?,
            Err(why) => {
                self.ignored.push((place as u32, why));
                self.write.has_ignored = true;
            }
        }
        Ok(())
    }

    #[inline]
    fn id(&self, text: &[u8]) -> Result<Id, IdError> {
        let (named, value) = Id::split(text)?;
        let id_type = self.settings.id_type(&named);
        // A listener may have opted out under a key of release 0.1.0. The change then gets that key, so that the log
        // leaves it out as it does any change to an erased key.
        let erased = self.opt_outs.former_id(id_type, value);
        erased.map_or_else(|| Id::new(id_type.clone(), value), Ok)
    }
}
